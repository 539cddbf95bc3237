_target_: torch_lifelong.heads.OnlineRidge
penalty: 1.0
noise: 0.25
loss: null
clip: null
