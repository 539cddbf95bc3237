_target_: torch_lifelong.heads.OnlineNewton
step: 1.0
penalty: 1.0
loss: null
clip: null
