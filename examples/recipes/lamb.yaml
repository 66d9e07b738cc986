# LAMB for the model of `schuss demo`. Its rate is a share of each matrix's norm. Without decay there is no
# trust ratio, so those parameters get a rate that suits Adam.
rule: lamb
lr: 0.04
betas: [0.9, 0.95]
weight_decay: 0.01
max_grad_norm: 1.0
schedule: {name: linear, warmup_fraction: 0.1, total_steps: 400}
groups:
  - {role: [norm, bias, embedding], weight_decay: 0, lr: 3.0e-3}
