# Schedule-Free AdamW for the model of `schuss demo`. It needs a warm-up, but no horizon.
rule: adamwschedulefree
lr: 2.0e-3
betas: [0.9, 0.95]
weight_decay: 0.1
warmup_steps: 40
max_grad_norm: 1.0
groups:
  - {role: [norm, bias, embedding], weight_decay: 0}
