_target_: torch_lifelong.extractors.TorchVision
name: ???
weights: DEFAULT # or as in IMAGENET1K_V1, or null for random ones
