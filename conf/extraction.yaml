# How a frozen extractor is run.
extraction:
  cache: true # a folder; true for the default one; false for none
  batch_size: 32
  workers: null
  device: auto # the trainer's; in other commands, a GPU if there is one
  precision: ${oc.select:trainer.precision,32}
