# The keys of every command that reads a table.
data:
  decimal: null # Either point or comma. By default it is inferred from the numbers.
  dates: null # One of day_first, month_first and year_first. By default it is inferred.
  missing: null # Values that mean an empty cell, as [-999,unknown], or by column as {age:[99]}.

limits: # Larger inputs are refused.
  features: 20000
  classes: 50000
  memory_gb: 32
  file_gb: 8
