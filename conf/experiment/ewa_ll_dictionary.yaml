# @package _global_
defaults:
  - override /data: dictionary
  - override /learner: ewa_ll
  - override /head: gradient

data:
  test_fraction: 0
learner:
  standardize: false
representation:
  n_components: ${data.n_components}
  intercept: false

study:
  _target_: torch_lifelong.studies.dictionary.paper_figures
  step: ${head.step}
  seed: ${seed}
  stream:
    _target_: torch_lifelong.data.synthetic.dictionary
    n_tasks: ${data.n_tasks}
    n_rows: ${data.n_rows}
    n_features: ${data.n_features}
    n_components: ${data.n_components}
    noise: ${data.noise}
    seed: ${data.seed}
