rule: muon
lr: 2e-2
weight_decay: 0.1
max_grad_norm: 1.0
schedule: {name: cosine, warmup_steps: 10, total_steps: 100, final_ratio: 0.1}
fallback: {lr: 3e-4, betas: [0.9, 0.95]}
strict: true
groups:
  - {role: [norm, bias, embedding], weight_decay: 0}
  - {match: "qkv.*", module: Linear, ndim: 2, num_heads: 3}
  - {role: lm_head, rule: lion, lr_mult: 0.5, wd_mult: 2, tag: head}
  - {match: "frozen.*", exclude: true}
