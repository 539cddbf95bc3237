_target_: torch_lifelong.data.datasets.schools
root: null
task: task
target: target
kind: regression
