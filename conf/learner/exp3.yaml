# @package _global_
# To use another learner within tasks, add +learner@learner.algorithm=hierarchical.
defaults:
  - override /representation: bank

learner:
  _target_: torch_lifelong.learners.EXP3
  bank: ${oc.select:backbones,${representation}}
  seed: ${seed}

# The bank is small, because each member learns only from the tasks for which it is chosen.
representation:
  members: {count: 3, n_components: 8}
  intercept: false
