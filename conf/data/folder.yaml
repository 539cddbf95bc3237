_target_: torch_lifelong.data.sources.read_folder
path: ???
target: class
input: image
