_target_: torch_lifelong.curricula.Largest
seed: ${seed}
