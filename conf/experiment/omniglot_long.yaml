# @package _global_
defaults:
  - omniglot

data:
  ways: 20
  episodes: 4000
  shots: 5
learner:
  batch_size: 100
