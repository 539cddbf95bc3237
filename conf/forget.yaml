defaults:
  - command
  - reading
  - _self_

model: ???
tasks: null
out: ???
trust: false # Let the model import classes of your own.

data:
  # The rows to forget. They are matched by task and key, or by all their values if the model has
  # no key.
  path: null
  encoding: utf-8-sig
  sheet: null # A workbook's sheet, or a list. By default, all that have the columns are joined.
  melt: null # If there is a column for each period, the name of the column that takes their headings.
  quotes: null # Set it to false to read quotes as ordinary characters.

hydra:
  help:
    app_name: lifelong-forget
    header: |
      Write a copy of a saved model without some of its tasks or rows, and refit what the rest share.

      Examples:
        lifelong-forget model=runs/may tasks=[york,leeds] out=runs/fewer
        lifelong-forget model=runs/may data.path=withdrawn.csv out=runs/fewer

      Main keys:
        model=FOLDER    The saved model. Its own files are not changed. Required.
        out=FOLDER      Where the new model goes. Required.
        tasks=[A,B]     The tasks to forget. Set either this or data.path.
        data.path=FILE  A table of the rows to forget.
        trust=false     Set it to true to let the model import classes of your own.
