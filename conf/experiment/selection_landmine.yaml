# @package _global_
# For lifelong-compare. The published savings are from Ruvolo and Eaton's AAAI 2013 poster.
defaults:
  - /selection
  - override /data: landmine
  - override /learner: ella

published: {infomax: 5.1, diversity: 29.4, diversity_pp: 18.1}
published_targeted: {targeted_infomax: 17.9, infomax: -1.7, diversity: 14.9, diversity_pp: 8.5}
