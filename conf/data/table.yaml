_target_: torch_lifelong.data.read.read_table
path: ???
encoding: utf-8-sig
sheet: null # A workbook's sheet, or a list. By default, all that have the columns are joined.
melt: null # If there is a column for each period, the name of the column that takes their headings.
quotes: null # Set it to false to read quotes as ordinary characters.
