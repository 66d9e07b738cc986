# Adafactor for the model of `schuss demo`, with an absolute rate as the transformers Trainer sets it up.
rule: adafactor
lr: 1.2e-3
relative_step: false
scale_parameter: false
weight_decay: 0.1
max_grad_norm: 1.0
schedule: {name: linear, warmup_fraction: 0.1, total_steps: 400}
groups:
  - {role: [norm, bias, embedding], weight_decay: 0}
