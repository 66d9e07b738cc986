"""MARS (Yuan et al., arXiv:2411.10438) on AdamW, with the options of `timm.optim.Mars`."""

import schuss


@schuss.rule(exp_avg="signed", exp_avg_sq="nonnegative", last_grad="signed")
def mars(
    g,
    p,
    s,
    t,
    *,
    lr=3e-3,
    weight_decay=0.0,
    betas=(0.9, 0.99),
    eps=1e-8,
    gamma=0.025,
    optimize_1d=False,
    lr_1d_factor=1.0,
):
    corrects = optimize_1d or p.ndim >= 2
    h = g
    if corrects:
        if t > 1:
            h = g + gamma * betas[0] / (1 - betas[0]) * (g - s.last_grad)
        h = h / h.norm().clamp(min=1)
    s.last_grad = g
    s.exp_avg = betas[0] * s.exp_avg + (1 - betas[0]) * h
    s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * h * h
    u = s.exp_avg / (1 - betas[0] ** t) / ((s.exp_avg_sq / (1 - betas[1] ** t)).sqrt() + eps)
    # The factor on a vector's learning rate holds for its decay too.
    return u if corrects else lr_1d_factor * u + (lr_1d_factor - 1) * weight_decay * p
