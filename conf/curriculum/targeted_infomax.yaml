_target_: torch_lifelong.curricula.TargetedInfoMax
targets: ???
probe: 10
seed: ${seed}
