_target_: torch_lifelong.learners.Pooled
