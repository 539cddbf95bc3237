_target_: torch_lifelong.data.datasets.landmine
root: null
task: task
target: target
kind: binary
