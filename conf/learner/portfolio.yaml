# Add a member with +learner@learner.members.NAME=go_mtl.
# Drop one with learner.members.NAME=null.
defaults:
  - /learner@members.hierarchical: hierarchical
  - /learner@members.ella_small: ella
  - /learner@members.ella: ella
  - /learner@members.ella_large: ella
  - _self_

_target_: torch_lifelong.learners.Portfolio
members:
  ella_small: {n_components: 2, ridge: 0.4}
  ella_large: {n_components: 10, sparsity: 4.0, basis_penalty: 0.05}
held_out: 0.3
share: 0.5
seed: ${seed}
