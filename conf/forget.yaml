defaults:
  - command
  - _self_

model: ???
tasks: ???
out: ???
trust: false

hydra:
  help:
    app_name: lifelong-forget
    template: |
      Take tasks out of a saved model, and refit what the others share:
        lifelong-forget model=DIR tasks=[a,b] out=DIR2

      $CONFIG
      ${hydra.help.footer}
