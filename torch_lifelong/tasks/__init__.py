"""Tasks, and the tables, arrays, generators and public data sets that they come from."""
