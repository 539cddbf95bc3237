# @package _global_
defaults:
  - override /representation: backbones

extractor:
  _target_: torch_lifelong.extractors.Concatenated
  members: ??? # Hugging Face names as [a,b], or any extractors by name
backbones: ${extractor} # for a learner that runs only one of them
