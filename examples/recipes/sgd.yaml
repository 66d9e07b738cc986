# SGD for the model of `schuss demo`.
rule: sgd
lr: 0.12
momentum: 0.9
nesterov: true
max_grad_norm: 1.0
schedule: {name: linear, warmup_fraction: 0.1, total_steps: 400}
