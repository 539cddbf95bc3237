# @package _global_
defaults:
  - override /data: landmine
  - override /learner: ella

data:
  test_fraction: 0.5
  shuffle: true

learner:
  sparsity: 4.0
  ridge: 0.4
  basis_penalty: 0.03
