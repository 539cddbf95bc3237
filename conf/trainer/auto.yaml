accelerator: auto # a GPU if there is one
devices: 1 # ranks on each node, or a list of GPUs, or auto
num_nodes: 1
precision: 32 # of extractors: also bf16-mixed or 16-mixed
enable_progress_bar: true
