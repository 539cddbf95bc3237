_target_: torch_lifelong.curricula.Given
