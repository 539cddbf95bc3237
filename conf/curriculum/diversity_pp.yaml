_target_: torch_lifelong.curricula.DiversityPP
probe: 10
seed: ${seed}
