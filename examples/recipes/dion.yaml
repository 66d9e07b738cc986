# Dion at half rank for the model of `schuss demo`.
rule: dion
lr: 4.0e-2
rank_fraction: 0.5
weight_decay: 0.1
max_grad_norm: 1.0
schedule: {name: linear, warmup_fraction: 0.1, total_steps: 400}
fallback: {lr: 2.0e-3, betas: [0.9, 0.95]}
groups:
  - {role: [norm, bias, embedding], weight_decay: 0}
  - {match: "*.qkv.weight", num_heads: 3}
