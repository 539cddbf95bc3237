_target_: torch_lifelong.tasks.datasets.schools
root: null
task: task
target: target
kind: regression
