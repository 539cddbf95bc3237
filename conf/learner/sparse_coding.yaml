_target_: torch_lifelong.learners.SparseCoding
n_components: null # By default, half the number of features.
radius: 1.0
setting: ${setting}
tolerance: 0.001
max_rounds: 100
seed: ${seed}
