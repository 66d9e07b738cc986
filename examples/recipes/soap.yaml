# SOAP for the model of `schuss demo`.
rule: soap
lr: 1.6e-2
betas: [0.9, 0.95]
weight_decay: 0.1
max_grad_norm: 1.0
schedule: {name: linear, warmup_fraction: 0.1, total_steps: 400}
fallback: {betas: [0.9, 0.95]}
groups:
  - {role: [norm, bias, embedding], weight_decay: 0}
