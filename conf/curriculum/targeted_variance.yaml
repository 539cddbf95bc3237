_target_: torch_lifelong.curricula.TargetedVarianceReduction
targets: ???
probe: 0
cost: null # With rows, a task's gain is divided by its number of rows.
seed: ${seed}
