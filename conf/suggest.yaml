defaults:
  - command
  - reading
  - extraction
  - _self_
  - curriculum: infomax # It ranks the tasks when all their rows have labels.

model: null # Without a model, set data.task and data.target.
out: ???
trust: false # Let the model import classes of your own.
seed: 0

level: tasks # Either tasks or rows.
n: null # The most to choose. The default is 100, unless there is a budget.
targets: null # The tasks whose errors matter, as in [a,b], or a file of such rows.
cost: null # A column of prices. With rows, each row costs 1.
budget: null # The most that the choices may cost in total.

data:
  path: ???
  task: null # Set this if the column had another name in training.
  target: null
  input: null
  kind: null # This key and the next three are used only when there is no model.
  features: null
  ignore: []
  categorical: []
  encoding: utf-8-sig
  sheet: null # A workbook's sheet, or a list. By default, all that have the columns are joined.
  melt: null # If there is a column for each period, the name of the column that takes their headings.
  quotes: null # Set it to false to read quotes as ordinary characters.

hydra:
  help:
    app_name: lifelong-suggest
    header: |
      Choose which of a table's unlabelled tasks or rows to label next.

      Examples:
        lifelong-suggest model=runs/may data.path=candidates.csv out=next.csv n=5 targets=[york,leeds]
        lifelong-suggest model=runs/may data.path=candidates.csv out=next.csv level=rows budget=200

      Main keys:
        model=FOLDER        The saved model. Without one, set data.task and data.target.
        data.path=FILE      The table of candidates. Required.
        out=FILE            The .csv or .parquet file to write the choices to. Required.
        level=tasks         Whether to choose whole tasks or single rows: tasks or rows.
        n=100               The most tasks or rows to choose.
        cost=COLUMN         The column that holds the price of a label. With cost=rows, rows are counted.
        budget=200          The most that the choices may cost in total.
        targets=[A,B]       The tasks whose errors matter, or a file of such rows. By default, all tasks.
        data.task=COLUMN    The column that names each row's task.
        data.target=COLUMN  The column that will hold the labels.
