_target_: torch_lifelong.data.synthetic.generated_table
generator:
  _target_: torch_lifelong.data.synthetic.irregular
  _partial_: true
trouble: corrupted # One of corrupted, unrelated and changing.
n_tasks: 100
n_rows: 30
n_features: 10
n_components: 2
noise: 0.3
seed: ${seed}
scale: false
