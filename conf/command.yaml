# What every command shares: Hydra makes no folders or logs of its own.
defaults:
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${out}
    subdir: ${hydra.job.num}
  help:
    footer: "Set any key as key=value. Quote values that hold # ( , or =, as in \"data.task='subject#'\"."
