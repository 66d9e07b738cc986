adam:
  beta1: 0.9
  beta2: 0.95
  use_adamw: true
  weight_decay: 0.1
lr: 0.002
lr_scheduler: af3
warmup_steps: 4
decay_every_n_steps: 6
grad_clip_norm: 10
finetune_params_with_substring:
- head
finetune:
  lr: 0.001
  warmup_steps: 1
  max_steps: 9
