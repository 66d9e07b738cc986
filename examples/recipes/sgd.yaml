# SGD for the model of `schuss demo`. At this rate it relies on clipping.
rule: sgd
lr: 0.3
momentum: 0.9
nesterov: true
max_grad_norm: 1.0
schedule: {name: linear, warmup_fraction: 0.1, total_steps: 400}
