rule: adamw
lr: 2e-3
betas: [0.9, 0.95]
weight_decay: 0.1
max_grad_norm: 0.5
schedule: {name: cosine, warmup_steps: 4, total_steps: 12}
groups:
  - {role: [norm, bias], weight_decay: 0}
