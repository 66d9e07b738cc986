trainer:
  init:
    model:
      name: gpt2
    optimizer:
      AdamW:
        betas: [0.9, 0.95]
        weight_decay: 0.1
        adjust_learning_rate:
          embedding: 10
        params:
        - params: fc.weight
          tag: hidden
    schedulers:
    - SequentialLR:
        schedulers:
        - LinearLR: {initial_learning_rate: 0.0, end_learning_rate: &peak 0.002, total_iters: 4}
        - CosineDecayLR: {initial_learning_rate: *peak, end_learning_rate: 2.0e-4, total_iters: 8}
    - LinearWD: {initial_val: 0.1, end_val: 0.4, total_iters: 12, param_group_tags: hidden}
    precision:
      max_gradient_norm: 0.5
