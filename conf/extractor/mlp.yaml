_target_: torch_lifelong.extractors.MLP
width: 64
depth: 1
seed: ${seed}
