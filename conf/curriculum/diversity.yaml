_target_: torch_lifelong.curricula.Diversity
probe: 10
seed: ${seed}
