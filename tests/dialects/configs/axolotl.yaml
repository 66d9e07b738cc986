base_model: tiny
sequence_len: 16
wandb_project:
optimizer: adamw_torch_fused
learning_rate: 2e-3
weight_decay: 0.1
embedding_lr_scale: 0.5
lr_groups:
  - {name: FC, modules: [fc], lr: 0.001}
lr_scheduler: cosine
cosine_min_lr_ratio: 0.1
warmup_ratio: 0.34
max_steps: 12
max_grad_norm:
