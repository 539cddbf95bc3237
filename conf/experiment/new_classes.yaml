# @package _global_
# A preset for classes that arrive over time, which stores no rows. Its random filters suit small
# grey images. For text or photographs, choose a pretrained extractor instead.
defaults:
  - override /learner: class_incremental
  - override /extractor: random_filters

scenario: class
learner:
  expansion: 4000
