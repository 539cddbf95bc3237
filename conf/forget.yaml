defaults:
  - command
  - reading
  - _self_

model: ???
tasks: null
out: ???
trust: false

data:
  path: null # rows to take out: their tasks and keys, or with no key, all their values
  encoding: utf-8-sig
  sheet: null

hydra:
  help:
    app_name: lifelong-forget
    template: |
      Take tasks or rows out of a saved model, and refit what the others share:
        lifelong-forget model=DIR tasks=[a,b] out=DIR2
        lifelong-forget model=DIR data.path=F out=DIR2

      $CONFIG
      ${hydra.help.footer}
