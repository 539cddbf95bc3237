defaults:
  - command
  - _self_

model: ???
task: ??? # null for no task in particular
out: ???
trust: false

hydra:
  help:
    app_name: lifelong-export
    template: |
      Write one task's predictor as a file that torch.export.load opens:
        lifelong-export model=DIR task=NAME out=F.pt2

      $CONFIG
      ${hydra.help.footer}
