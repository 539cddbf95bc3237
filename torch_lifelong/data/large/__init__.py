"""Tables that are larger than memory, read in pieces that each hold whole tasks."""
