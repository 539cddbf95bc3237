_target_: torch_lifelong.data.synthetic.generated_table
generator:
  _target_: torch_lifelong.data.synthetic.dictionary
  _partial_: true
n_tasks: 150
n_rows: 100
n_features: 5
n_components: 2
noise: 0.1
seed: ${seed}
scale: false
