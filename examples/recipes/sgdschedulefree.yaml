# Schedule-Free SGD for the model of `schuss demo`. It needs a warm-up, but no horizon.
rule: sgdschedulefree
lr: 0.8
momentum: 0.9
warmup_steps: 40
max_grad_norm: 1.0
