# @package _global_
defaults:
  - override /data: dictionary
  - override /learner: ewa_ll
  - override /head: gradient
  - override /representation: bank

data:
  n_tasks: 500
  n_features: 3
  n_components: 1
  test_fraction: 0
head:
  clip: 2.0
learner:
  standardize: false
representation:
  intercept: false
  members:
    count: 50
    n_components: 1
    identity: false
