_target_: torch_lifelong.extractors.TorchVision
name: ???
weights: DEFAULT
