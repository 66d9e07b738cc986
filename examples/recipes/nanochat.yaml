# Muon as nanochat runs it, for the model of `schuss demo`. The other parameters are trained as in muon.yaml.
rule: muon
lr: 2.0e-2
ns_coefficients: polar_express
ns_margin: 1.01
eps: 1.0e-6
row_equilibrate: true
renormalize: true
beta2: 0.9
weight_decay: 0.28
adjust_weight_decay: true
cautious_wd: true
max_grad_norm: 1.0
schedule: {name: wsd, warmup_fraction: 0.1, decay_fraction: 0.65, final_ratio: 0.05, total_steps: 400}
weight_decay_schedule: {name: cosine, total_steps: 400}
# From 0.85 up to 0.97, and down to 0.90 while the learning rate falls. nanochat rises for 400 steps.
momentum_schedule:
  name: wsd
  scale: 0.97
  initial_ratio: 0.8763
  final_ratio: 0.9278
  warmup_fraction: 0.1
  decay_fraction: 0.65
  total_steps: 400
fallback:
  lr: 1.6e-2
  betas: [0.9, 0.95]
  weight_decay: 0.1
  cautious_wd: false
  weight_decay_schedule: null
  momentum_schedule: null
groups:
  - {role: [norm, bias, embedding], weight_decay: 0}
  - {match: "*.qkv.weight", num_heads: 3}
