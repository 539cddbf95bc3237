# @package _global_
defaults:
  - override /representation: backbones

extractor:
  _target_: torch_lifelong.extractors.Concatenated
  members: ??? # Hugging Face names as [a,b], or a mapping from names to any extractors.
backbones: ${extractor} # EXP3 reads this key, as it runs only one member for each task.
