"""A user's matrix rule that reads the weight, and has state of every kind and of several shapes."""

import torch

import schuss

KINDS = {
    "momentum": "signed",
    "left": "nonnegative",
    "right": "signed",
    "slow": "weight",
    "refreshed": "signed",
}


@schuss.matrix_rule(**KINDS)
def two_sided(g, p, s, t, *, betas=(0.9, 0.99), frequency=2):
    if t == 1:
        s.left = g.new_zeros(len(g), 1)
    if (t - 1) % frequency == 0:
        s.right = torch.eye(g.shape[1], dtype=g.dtype, device=g.device) + (g.T @ g) / g.square().sum()
        s.refreshed = float(t)
    s.momentum.lerp_(g, 1 - betas[0])
    s.left = betas[1] * s.left + (1 - betas[1]) * g.square().mean(1, keepdim=True)
    s.slow = 0.75 * s.slow + 0.25 * p
    return s.momentum @ s.right / (s.left.sqrt() + 0.1) / (1 + t - s.refreshed) + (p - s.slow)
