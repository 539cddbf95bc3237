# @package _global_
# For lifelong-compare. The published savings are from Ruvolo and Eaton's AAAI 2013 poster.
defaults:
  - /selection
  - override /data: schools
  - override /learner: hierarchical

published: {infomax: 29.8, diversity: 21.0, diversity_pp: 26.2}
published_targeted: {targeted_infomax: 26.9, infomax: 20.1, diversity: 22.3, diversity_pp: 16.4}
