# @package _global_
# For lifelong-compare. The published savings are from Ruvolo and Eaton's AAAI 2013 poster.
defaults:
  - /selection
  - override /data: clustered
  - override /learner: ella

n_targets: 1
learner:
  shared_mean: false
  sparsity: 6.0
  basis_penalty: 0.05

published: {infomax: 10.2, diversity: 20.2, diversity_pp: 17.0}
published_targeted: {targeted_infomax: 38.4, infomax: 11.4, diversity: 19.9, diversity_pp: 16.6}
