"""From a table's columns to features and targets."""
