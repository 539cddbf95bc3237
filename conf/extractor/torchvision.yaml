_target_: torch_lifelong.extractors.TorchVision
name: ???
weights: DEFAULT # The name of the weights, such as IMAGENET1K_V1, or null for random weights.
