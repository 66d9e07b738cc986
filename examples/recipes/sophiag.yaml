# SophiaG for the model of `schuss demo`, whose loop refreshes the Hessian every tenth step.
rule: sophiag
lr: 1.0e-3
betas: [0.9, 0.95]
rho: 0.3
bs: 512  # tokens in a batch: 8 windows of 64
weight_decay: 0.2
max_grad_norm: 1.0
schedule: {name: linear, warmup_fraction: 0.1, total_steps: 400}
groups:
  - {role: [norm, bias, embedding], weight_decay: 0}
