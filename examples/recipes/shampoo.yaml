# Shampoo with Adam grafting for the model of `schuss demo`.
rule: shampoo
lr: 8.0e-3
betas: [0.9, 0.95]
grafting_config: {beta2: 0.95}
max_preconditioner_dim: 128
precondition_frequency: 10
weight_decay: 0.1
max_grad_norm: 1.0
schedule: {name: linear, warmup_fraction: 0.1, total_steps: 400}
fallback: {betas: [0.9, 0.95]}
groups:
  - {role: [norm, bias, embedding], weight_decay: 0}
