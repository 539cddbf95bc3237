_target_: torch_lifelong.data.synthetic.generated_table
generator:
  _target_: torch_lifelong.data.synthetic.related
  _partial_: true
n_tasks: 80
n_rows: 200 # Each round offers data.actions of these rows.
n_features: 10
n_components: 2
noise: 0.1
seed: ${seed}
bandit: 1
