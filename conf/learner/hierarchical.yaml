_target_: torch_lifelong.learners.Hierarchical
refresh: 16
full_width: 200
