_target_: torch_lifelong.learners.ELLA
n_components: 5
sparsity: 2.0
ridge: 0.1
basis_penalty: 0.2
shared_mean: true
tolerance: 0.1
narrow_width: 100
