_target_: torch_lifelong.learners.Hierarchical
refresh: 16
