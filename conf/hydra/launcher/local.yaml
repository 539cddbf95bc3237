# Start all the runs of a --multirun at once on this machine, through submitit.
defaults:
  - submitit_local
  - _self_

tasks_per_node: ${lifelong.per_node:${trainer.devices}}
timeout_min: 10080
