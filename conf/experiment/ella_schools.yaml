# @package _global_
defaults:
  - override /data: schools
  - override /learner: ella

data:
  test_fraction: 0.5
  shuffle: true

learner:
  ridge: 0.4
