# One Slurm job for each run of a --multirun, sized by the trainer, and requeued when time is up.
defaults:
  - submitit_slurm
  - _self_

name: lifelong
nodes: ${trainer.num_nodes}
tasks_per_node: ${lifelong.per_node:${trainer.devices}}
gpus_per_node: ${lifelong.per_node:${trainer.devices},${trainer.accelerator}}
cpus_per_task: 4
timeout_min: 240
signal_delay_s: 120 # the warning must leave time for one task and a save
max_num_timeout: 20
additional_parameters:
  requeue: true
