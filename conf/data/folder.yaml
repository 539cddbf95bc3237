_target_: torch_lifelong.tasks.sources.read_folder
path: ???
target: class
input: image
