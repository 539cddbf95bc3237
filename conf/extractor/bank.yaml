defaults:
  - override /representation: backbones

_target_: torch_lifelong.extractors.Several
members: ??? # Hugging Face names as [a,b], or any extractors by name
