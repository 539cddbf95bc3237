_target_: torch_lifelong.learners.IncrementalRidge
penalty: 0.1
step: 1.0
