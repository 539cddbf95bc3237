# Submit one Slurm job for each run of a --multirun. The trainer's keys set the size of a job, and
# a job is requeued when it reaches its time limit.
defaults:
  - submitit_slurm
  - _self_

name: lifelong
nodes: ${trainer.num_nodes}
tasks_per_node: ${lifelong.per_node:${trainer.devices}}
gpus_per_node: ${lifelong.per_node:${trainer.devices},${trainer.accelerator}}
cpus_per_task: 4
timeout_min: 240
signal_delay_s: 120 # This must leave time to finish one task and save a checkpoint.
max_num_timeout: 20
additional_parameters:
  requeue: true
