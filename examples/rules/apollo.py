"""APOLLO (Zhu et al., arXiv:2412.05270) as a matrix rule: AdamW's steps from moments of low rank.

Adam runs on a random projection of the gradient. How much it lengthens each row there is how much the same
row of the whole gradient is lengthened. Import this file, and then use the rule by its name:

    opt = schuss.build(model, {"rule": "apollo", "lr": 0.01, "rank": 128})

APOLLO-Mini is `rank` 1, `scale_type` "tensor" and `scale` 128.
"""

from typing import Literal

import torch

import schuss


@schuss.matrix_rule(exp_avg="signed", exp_avg_sq="nonnegative", projection="signed", last_norm="nonnegative")
def apollo(
    g,
    p,
    s,
    t,
    *,
    lr=1e-3,
    weight_decay=0.0,
    betas=(0.9, 0.999),
    eps=1e-6,
    rank=128,
    update_proj_gap=200,
    proj: Literal["random", "svd"] = "random",
    scale_type: Literal["channel", "tensor"] = "channel",
    scale=1.0,
    disable_nl=False,
):
    wide = g.shape[0] < g.shape[1]
    g = g.T if wide else g
    if (t - 1) % update_proj_gap == 0:
        if proj == "svd":
            s.projection = torch.linalg.svd(g, full_matrices=False).Vh[:rank]
        else:
            s.projection = torch.randn(rank, g.shape[1], dtype=g.dtype, device=g.device) / rank**0.5
    low = g @ s.projection.T
    if t == 1:
        s.exp_avg, s.exp_avg_sq, s.last_norm = torch.zeros_like(low), torch.zeros_like(low), g.new_zeros(())

    s.exp_avg = betas[0] * s.exp_avg + (1 - betas[0]) * low
    s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * low * low
    adam = s.exp_avg / (s.exp_avg_sq.sqrt() + eps)
    along = 1 if scale_type == "channel" else (0, 1)
    u = g * (adam.norm(dim=along, keepdim=True) / (low.norm(dim=along, keepdim=True) + 1e-8))

    if not disable_nl:  # The norm may grow by 1% a step. One of 0 has yet to be set.
        norm = u.norm()
        excess = torch.where(s.last_norm > 0, norm / (s.last_norm + 1e-8) / 1.01, 1).clamp(min=1)
        u, s.last_norm = u / excess, norm / excess
    correction = (1 - betas[1] ** t) ** 0.5 / (1 - betas[0] ** t)
    u = u * (scale**0.5 * correction * (1 - lr * weight_decay))  # The decay comes after the step.
    return u.T if wide else u
