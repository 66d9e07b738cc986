# GaLore at a quarter of the full rank for the model of `schuss demo`.
rule: galore_adamw
lr: 6.4e-2
betas: [0.9, 0.95]
rank: 32
update_proj_gap: 50
weight_decay: 0.1
max_grad_norm: 1.0
schedule: {name: linear, warmup_fraction: 0.1, total_steps: 400}
fallback: {lr: 2.0e-3, betas: [0.9, 0.95]}
groups:
  - {role: [norm, bias, embedding], weight_decay: 0}
