_target_: torch_lifelong.representations.Backbones
combine: true
