# @package _global_
study:
  _target_: torch_lifelong.studies.rates.rates
  tasks: [4, 8, 16, 32, 64, 128]
  rows: [4, 16, 64, 256]
  toy_repeats: 24
  repeats: 3 # The number of repeats on the dictionary stream.
  seed: ${seed}
