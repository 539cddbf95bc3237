defaults:
  - command
  - _self_
  - data: dictionary
  - learner: hierarchical
  - representation: dictionary
  - head: ridge
  - curriculum: given
  - trainer: cpu
  - logger: csv
  - experiment: null

out: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
overwrite: false
model: null # a saved model to go on from
trust: false # let that model name classes of your own
seed: 0
setting: null # for ewa_ll: online_within_online or batch_within_online
study: null # a function that adds a section to the report
baselines: true # score isolated and pooled on the same split
matrix: false # score every earlier task after each one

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

checkpoint:
  every: null
  seconds: 30

hydra:
  help:
    app_name: lifelong-train
    header: |
      Learn a table of tasks one after another, and leave a model and a report:
        lifelong-train data=table data.path=F data.task=COL data.target=COL out=DIR
