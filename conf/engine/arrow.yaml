name: arrow # Read the table in chunks, and regroup it by task in temporary files.
