# @package _global_
# For another algorithm within tasks, add +learner@learner.algorithm=hierarchical.
defaults:
  - override /representation: bank

learner:
  _target_: torch_lifelong.learners.EXP3
  bank: ${oc.select:backbones,${representation}}
  seed: ${seed}

# A small bank, as each member needs tasks of its own.
representation:
  members: {count: 3, n_components: 8}
  intercept: false
