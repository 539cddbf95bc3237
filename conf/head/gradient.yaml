_target_: torch_lifelong.heads.OnlineGradient
step: 0.1
radius: null
loss: null
clip: null
