# Lion for the model of `schuss demo`: a smaller rate than AdamW takes, and a larger decay to match.
rule: lion
lr: 6.0e-4
betas: [0.9, 0.95]
weight_decay: 0.5
max_grad_norm: 1.0
schedule: {name: linear, warmup_fraction: 0.1, total_steps: 400}
groups:
  - {role: [norm, bias, embedding], weight_decay: 0}
