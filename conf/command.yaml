# The keys that every command shares. They stop Hydra from making folders and logs of its own.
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
    # Each command's file sets the header, which holds its examples and its main keys.
    template: |-
      ${hydra.help.header}
      All keys, with their current values (??? means that there is no default):
      $CONFIG
      ${hydra.help.footer}
    footer: "Set any key as key=value. Quote values that hold # ( , or =, as in \"data.task='subject#'\"."
