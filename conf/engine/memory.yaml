name: memory # Read the whole table at once.
