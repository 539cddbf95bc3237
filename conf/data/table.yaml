_target_: torch_lifelong.tasks.files.read_table
path: ???
encoding: utf-8-sig
sheet: null
