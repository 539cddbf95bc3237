_target_: torch_lifelong.data.synthetic.generated_table
generator:
  _target_: torch_lifelong.data.synthetic.sparse
  _partial_: true
n_tasks: 200
n_rows: 10
n_features: 20
n_components: 10
n_active: 2
noise: 0.1
seed: ${seed}
scale: false
