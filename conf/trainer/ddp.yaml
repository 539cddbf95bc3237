defaults:
  - auto
  - _self_

devices: 2
