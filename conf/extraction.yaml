# How a frozen extractor is run.
extraction:
  cache: true # a folder; true for the default one; false for none
  batch_size: 32
  workers: null
  device: cpu
  precision: 32
