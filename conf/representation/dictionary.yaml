_target_: torch_lifelong.representations.Dictionary
n_components: 2
intercept: true
