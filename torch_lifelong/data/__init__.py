"""Tables: reading, encoding, splitting and writing them; and the built-in data."""
