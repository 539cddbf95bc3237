# What training and comparing share.
out: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
overwrite: false
model: null # a saved model to go on from
trust: false # let that model name classes of your own
seed: 0
setting: null # online_within_online, batch_within_online or batch_within_batch

data:
  task: null
  target: null
  features: null
  ignore: []
  categorical: []
  kind: null
  positive: null
  decimal: null
  scale: true
  test_fraction: 0.2
  max_rows: null
  shuffle: false
  evaluation_fraction: 0 # of the tasks: solved and scored, but never learned
  validate: false # set the test rows aside, and score on part of the training rows
