wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  project: torch-lifelong
  entity: null
  name: null
  group: null
  offline: false
