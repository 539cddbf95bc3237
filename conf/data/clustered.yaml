_target_: torch_lifelong.tasks.generators.generated_table
generator:
  _target_: torch_lifelong.tasks.generators.clustered
  _partial_: true
n_tasks: 80
n_rows: 20
n_features: 12
n_components: 5
noise: 0.2
seed: ${seed}
scale: false
