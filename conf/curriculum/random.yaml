_target_: torch_lifelong.curricula.Random
seed: ${seed}
