_target_: torch_lifelong.extractors.Timm
name: ???
