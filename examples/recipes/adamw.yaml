# AdamW for the model of `schuss demo`.
rule: adamw
lr: 2.0e-3
betas: [0.9, 0.95]
weight_decay: 0.1
max_grad_norm: 1.0
schedule: {name: linear, warmup_fraction: 0.1, total_steps: 400}
groups:
  - {role: [norm, bias, embedding], weight_decay: 0}
