defaults:
  - command
  - reading
  - extraction
  - _self_
  - curriculum: infomax

model: ???
out: ???
trust: false
seed: 0

data:
  path: ???
  task: null # if the columns have other names than in training
  target: null
  input: null
  encoding: utf-8-sig
  sheet: null

hydra:
  help:
    app_name: lifelong-suggest
    template: |
      Rank a table's tasks by how much a saved model would gain from them:
        lifelong-suggest model=DIR data.path=F out=S.csv
        lifelong-suggest ... curriculum=targeted_infomax curriculum.targets=[a,b]

      $CONFIG
      ${hydra.help.footer}
