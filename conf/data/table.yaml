_target_: torch_lifelong.data.read.read_table
path: ???
encoding: utf-8-sig
sheet: null
