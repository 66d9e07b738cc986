"""Adam-atan2 (Everett et al., arXiv:2407.05872): Adam without an epsilon, and with a bounded update."""

import torch

import schuss


@schuss.rule(exp_avg="signed", exp_avg_sq="nonnegative")
def adam_atan2(g, p, s, t, *, lr=1e-4, betas=(0.9, 0.99), a=1.27, b=1.0):
    s.exp_avg = betas[0] * s.exp_avg + (1 - betas[0]) * g
    s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * g * g
    m = s.exp_avg / (1 - betas[0] ** t)
    v = s.exp_avg_sq / (1 - betas[1] ** t)
    return a * torch.atan2(m, b * v.sqrt())
