_target_: torch_lifelong.tasks.datasets.landmine
root: null
task: task
target: target
kind: binary
