_target_: torch_lifelong.data.datasets.computer_survey
root: null
task: task
target: target
kind: regression
