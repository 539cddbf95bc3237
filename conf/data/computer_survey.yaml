_target_: torch_lifelong.tasks.datasets.computer_survey
root: null
task: task
target: target
kind: regression
