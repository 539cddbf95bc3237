_target_: torch_lifelong.learners.SparseCoding
n_components: null # half the features
radius: 1.0
setting: ${setting}
tolerance: 0.001
max_rounds: 100
seed: ${seed}
