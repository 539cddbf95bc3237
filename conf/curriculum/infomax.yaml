_target_: torch_lifelong.curricula.InfoMax
probe: 10
seed: ${seed}
