_target_: torch_lifelong.extractors.ConvNet
channels: 64
size: 28
colour: true
seed: ${seed}
