_target_: torch_lifelong.representations.Bank
members:
  _target_: torch_lifelong.representations.projections
  count: 31
  n_components: 2
  identity: true
intercept: true
