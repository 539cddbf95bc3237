# How a frozen extractor is run.
extraction:
  cache: true # Where features are cached: a folder, true for the default folder, or false.
  batch_size: 32
  workers: null # The number of processes that load inputs. By default it depends on the cores.
  # With auto, the trainer's device. Commands with no trainer use a GPU if there is one.
  device: auto
  precision: ${oc.select:trainer.precision,32}
