run_name: tiny
peak: 2e-3
save_folder: ${oc.env:NOT_SET_ANYWHERE}/${run_name}
model:
  max_sequence_length: 16
optimizer:
  name: adamw
  learning_rate: ${peak}
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  metrics_log_interval: 5
scheduler:
  name: cosine_with_warmup
  t_warmup: 4
  alpha_f: 0.1
  grad_clip_warmup_steps: 3
  grad_clip_warmup_factor: 2.0
data:
  paths: ${path.glob:/data/*.npy}
max_duration: 768T
global_train_batch_size: 4
max_grad_norm: 0.5
