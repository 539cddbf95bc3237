# The keys of every command that reads a table.
data:
  decimal: null # Either point or comma. By default it is inferred from the numbers.
  dates: null # day_first, month_first or year_first; year_week or year_month for 202401. By default it is inferred.
  missing: null # Values that mean an empty cell, as [-999,unknown], or by column as {age:[99]}.

limits: # Larger inputs are refused.
  features: 20000
  classes: 50000
  memory_gb: 32
  file_gb: 8
