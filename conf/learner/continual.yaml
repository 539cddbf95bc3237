_target_: torch_lifelong.learners.Continual
extractor: ${extractor}
strategies: ${oc.select:strategy,null}
scenario: ${scenario}
optimizer: Adam
lr: 0.001
options: {} # Further arguments of the optimiser. Add them as +learner.options.NAME=...
scheduler: null # The name of a class in torch.optim.lr_scheduler.
scheduler_options: {}
epochs: 4
min_steps: 50
batch_size: 64
augment: [] # A list of crop, flip, or modules that have a _target_.
clip: null
precision: ${oc.select:trainer.precision,32}
workers: ${extraction.workers}
seed: ${seed}
