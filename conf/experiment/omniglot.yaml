# @package _global_
# Set data.path and data.evaluation.path to the background and evaluation alphabets.
defaults:
  - override /data: table
  - override /learner: deep
  - override /extractor: convnet

data:
  ways: 5
  episodes: 2000
  shots: 6
  queries: 0
  evaluation: {path: "???", ways: 5, episodes: 600, shots: 1, queries: 5, points: 4}
extractor:
  colour: false
learner:
  epochs: 1
  shots: 1
  memory: 0
  half_life: 800
