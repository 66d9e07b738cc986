{
  "num-layers": 2,
  # These two sections are DeepSpeed's.
  "optimizer": {"type": "Adam", "params": {"lr": 0.002, "betas": [0.9, 0.95]}},
  "zero_optimization": {"stage": 0},
  "gradient_clipping": 0.5,
  "weight-decay": 0.05,
  "min_lr": 0.0002,
  "train-iters": 12,
  "lr-decay-style": "cosine",
  "warmup": 0.25,
}
