_target_: torch_lifelong.data.synthetic.generated_table
generator:
  _target_: torch_lifelong.data.synthetic.clustered
  _partial_: true
n_tasks: 60
n_rows: 60
n_features: 30
n_components: 5
noise: 0.1
seed: ${seed}
scale: false
