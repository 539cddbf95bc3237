defaults:
  - command
  - reading
  - extraction
  - _self_
  - engine: auto

model: ???
out: ???
trust: false # Let the model import classes of your own.
level: 0.9 # The coverage of the intervals, a list of several, or null for no intervals.
quantiles: [] # Quantiles to predict, as in [0.1,0.5,0.9].
threshold: null # For two classes, the lowest probability that counts as positive.
probabilities: null # Whether each class gets a column. By default it does for 3 to 16 classes.

data:
  path: ???
  task: null # Set this if the column had another name in training.
  input: null
  encoding: utf-8-sig
  sheet: null # A workbook's sheet, or a list. By default, all that have the columns are joined.
  melt: null # If there is a column for each period, the name of the column that takes their headings.
  quotes: null # Set it to false to read quotes as ordinary characters.

hydra:
  help:
    app_name: lifelong-predict
    header: |
      Write a copy of a table with a saved model's predictions added to its rows.

      Examples:
        lifelong-predict model=runs/may data.path=pupils.csv out=predictions.csv
        lifelong-predict model=runs/may data.path=pupils.csv out=predictions.csv quantiles=[0.1,0.9]

      Main keys:
        model=FOLDER         The saved model. Required.
        data.path=FILE       The table or the folder of images to predict. Required.
        out=FILE             The .csv or .parquet file to write. Required.
        level=0.9            The coverage of the prediction intervals, or null for no intervals.
        quantiles=[0.1,0.9]  Quantiles to predict, each in a column of its own.
        threshold=0.3        For two classes, the lowest probability that counts as positive.
        data.task=COLUMN     The task column, if it had another name in training.
        engine=auto          How the table is read: auto, memory, arrow (in chunks) or dask.
        trust=false          Set it to true to let the model import classes of your own.
