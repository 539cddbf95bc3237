"""Learning and predicting for tables that are larger than memory, a piece at a time."""
