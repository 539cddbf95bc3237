_target_: torch_lifelong.learners.Auto
refresh: 16
full_width: 200
