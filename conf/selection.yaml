# @package _global_
# The keys that the selection experiments share. Each curriculum runs twice, with two sizes of
# probe. A probe is the labelled rows of a candidate task that a curriculum may see.
curricula:
  - variance
  - variance curriculum.probe=10
  - targeted_variance
  - targeted_variance curriculum.probe=10
  - infomax
  - diversity
  - diversity_pp
  - targeted_infomax
  - infomax curriculum.probe=null
  - diversity curriculum.probe=null
  - diversity_pp curriculum.probe=null
  - targeted_infomax curriculum.probe=null
seeds: 50
n_targets: 3

data:
  test_fraction: 0.5
  evaluation_fraction: 0.5
