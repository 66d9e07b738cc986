"""ADOPT (Taniguchi et al., arXiv:2411.02853), with the options of `timm.optim.Adopt`."""

import schuss


@schuss.rule(exp_avg="signed", exp_avg_sq="nonnegative")
def adopt(
    g,
    p,
    s,
    t,
    *,
    weight_decay=0.0,
    betas=(0.9, 0.9999),
    eps=1e-6,
    clip_exp: float | None = 0.333,
    decoupled=False,
):
    no_decay = -weight_decay * p  # In the direction, this cancels the engine's decoupled decay.
    if not decoupled:
        g = g + weight_decay * p
    if t == 1:
        s.exp_avg_sq = g * g
        return no_decay
    normalised = g / s.exp_avg_sq.sqrt().clamp(min=eps)
    if clip_exp is not None:
        limit = (t - 1) ** clip_exp
        normalised = normalised.clamp(-limit, limit)
    s.exp_avg = betas[0] * s.exp_avg + (1 - betas[0]) * normalised
    s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * g * g
    return s.exp_avg if decoupled else s.exp_avg + no_decay
