_target_: torch_lifelong.learners.PACBayes
prior: centre # Either centre or subspace.
n_components: 2
penalty: null
standardize: true
setting: ${setting}
tolerance: 0.001
max_rounds: 200
