"""File formats and other libraries' tables, in and out."""
