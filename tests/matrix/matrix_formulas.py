"""The matrix rules as their references define them, for float64. The keywords have the references' defaults.

Each takes a weight, its gradient, a dictionary to keep state in and the number of the call, and returns the
new weight.
"""

import itertools
import math

import torch

JORDAN = [(3.4445, -4.775, 2.0315)] * 5
YOU = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
POLAR_EXPRESS = [  # for a matrix with a norm of 1 / 1.02
    (8.156554525, -22.483292926, 15.878769915),
    (4.042929935, -2.808917466, 0.500017845),
    (3.891667802, -2.772484153, 0.506064818),
    (3.285753658, -2.368129493, 0.464490242),
    (2.346541326, -1.709782838, 0.423235512),
]
RATE_FACTORS = {
    "original": lambda m, n: math.sqrt(max(1, m / n)),
    "match_rms_adamw": lambda m, n: 0.2 * math.sqrt(max(m, n)),
    "rms_norm": lambda m, n: 0.2 * math.sqrt(max(m, n)),
    "spectral_unclamped": lambda m, n: math.sqrt(m / n),
    "spectral_norm": lambda m, n: math.sqrt(m / n),
    "none": lambda m, n: 1,
}


def orthogonalised(d, table=JORDAN, margin=1):
    """What the iteration converges to, by way of the singular values and with no iteration on matrices."""
    u, x, vh = torch.linalg.svd(d.double().cpu(), full_matrices=False)
    x = x / (margin * x.norm())
    for a, b, c in table:
        x = a * x + b * x**3 + c * x**5
    return u * x @ vh


def _average(s, key, beta, x):
    s[key] = beta * s.get(key, 0) + (1 - beta) * x
    return s[key]


def _gram(x, dimension):
    unfolded = x.movedim(dimension, 0).reshape(x.shape[dimension], -1)
    return unfolded @ unfolded.T


def _along(x, dimension, matrix):
    return (x.movedim(dimension, -1) @ matrix.T).movedim(-1, dimension)


def _merged(shape, limit):
    sides = []
    for side in (side for side in shape if side > 1):
        if sides and sides[-1] * side <= limit:
            sides[-1] *= side
        else:
            sides.append(side)
    return sides or [1]


def muon(w, g, s, t, lr, weight_decay, momentum=0.95, nesterov=True, momentum_sum=False, adjust_lr_fn=None):
    share = 1 if momentum_sum else 1 - momentum
    m = s["momentum_buffer"] = momentum * s.get("momentum_buffer", 0) + share * g
    o = orthogonalised(share * g + momentum * m if nesterov else m)
    return (1 - lr * weight_decay) * w - lr * RATE_FACTORS[adjust_lr_fn or "original"](*w.shape) * o


def normuon(w, g, s, t, lr, weight_decay, mu=0.95, muon_beta2=0.95, nesterov=False, adjust_lr="rms_norm"):
    m = s["momentum"] = mu * s.get("momentum", 0) + g
    o = orthogonalised(g + mu * m if nesterov else m, YOU)
    n = o / (_average(s, "variance_neuron", muon_beta2, o.square().mean(1, keepdim=True)).sqrt() + 1e-8)
    o = n * o.norm() / n.norm()
    return (1 - lr * weight_decay) * w - lr * RATE_FACTORS[adjust_lr or "none"](*w.shape) * o


def nanochat(
    w,
    g,
    s,
    t,
    lr,
    weight_decay,
    momentum=0.95,
    row_equilibrate=False,
    renormalize=False,
    beta2=None,
    neuron_axis="longer",
    cautious_wd=False,
    adjust_weight_decay=False,
):
    """Muon with nanochat's iteration, and with those of its further stages that are asked for."""
    rows, columns = w.shape
    d = (1 - momentum) * g + momentum * _average(s, "momentum_buffer", momentum, g)
    if row_equilibrate:
        d = d * d.norm() / math.sqrt(rows) / d.norm(dim=1, keepdim=True).clamp(min=1e-6)
    x = orthogonalised(d, POLAR_EXPRESS, 1.01 + 1e-6 / d.norm())
    if renormalize:
        x = x * math.sqrt(min(rows, columns)) / x.norm().clamp(min=1e-6)
    if beta2 is not None:
        squares = x.square().mean(1 if rows >= columns or neuron_axis == "rows" else 0, keepdim=True)
        n = x / _average(s, "second_momentum_buffer", beta2, squares).clamp(min=1e-10).sqrt()
        x = n * x.norm() / n.norm().clamp(min=1e-10)
    k = RATE_FACTORS["original"](rows, columns)
    decay = weight_decay * w * (x * w >= 0 if cautious_wd else 1)
    return w - lr * (k * x + (k if adjust_weight_decay else 1) * decay)


def dion2(w, g, s, t, lr, weight_decay, fraction=0.25, ef_decay=0.95, adjust_lr="spectral_norm"):
    wide = torch.t if w.shape[0] > w.shape[1] else torch.clone
    m = wide(s.get("momentum", 0) + g)
    norms = m.abs().sum(1).tolist()
    chosen = sorted(range(len(m)), key=lambda row: -norms[row])[: math.ceil(fraction * len(m))]
    x = torch.zeros_like(m)
    x[chosen] = orthogonalised(m[chosen], POLAR_EXPRESS, 1.02)
    m[chosen] *= ef_decay
    s["momentum"] = wide(m)
    return (1 - lr * weight_decay) * w - lr * RATE_FACTORS[adjust_lr or "none"](*w.shape) * wide(x)


def dion(w, g, s, t, lr, weight_decay, mu=0.95, epsilon=1e-8):
    """The first Q, and with it the rank, has to be in the state."""
    rows, columns = w.shape
    tall = torch.t if rows < columns else torch.clone
    b = tall(s.get("momentum", 0) + g)
    p = torch.linalg.qr(b @ s["Q"]).Q
    r = b.T @ p
    s["momentum"] = tall(b - (1 - mu) * p @ r.T)
    s["Q"] = r / (r.norm(dim=0) + epsilon)
    return (1 - lr * weight_decay) * w - lr * math.sqrt(rows / columns) * tall(p @ s["Q"].T)


def shampoo(
    w,
    g,
    s,
    t,
    lr,
    weight_decay,
    betas=(0.9, 1.0),
    epsilon=1e-12,
    max_preconditioner_dim=1024,
    precondition_frequency=1,
    start_preconditioning_step=None,
    use_bias_correction=True,
    use_decoupled_weight_decay=True,
    grafting_config=None,
    use_merge_dims=True,
):
    start, size = start_preconditioning_step or precondition_frequency, max_preconditioner_dim
    c1, c2 = (1 - beta**t if use_bias_correction and beta < 1 else 1 for beta in betas)
    if not use_decoupled_weight_decay:
        g, weight_decay = g + weight_decay * w, 0
    h = _average(s, "filtered_grad", betas[0], g) / c1
    d = torch.zeros_like(w)
    if grafting_config:
        beta = grafting_config["beta2"]
        d = h / ((_average(s, "adagrad", beta, g * g) / (1 - beta**t)).sqrt() + grafting_config["epsilon"])

    shape = _merged(w.shape, size) if use_merge_dims else w.shape
    g, h, d = g.view(shape), h.view(shape), d.view(shape)
    for corner in itertools.product(*(range(0, side, size) for side in shape)):
        block = tuple(slice(first, first + size) for first in corner)
        x = h[block]
        for i in range(len(shape)):
            share = 1 - betas[1] if betas[1] < 1 else 1
            factor = s["L", corner, i] = betas[1] * s.get(("L", corner, i), 0) + share * _gram(g[block], i)
            if t == start or (t > start and t % precondition_frequency == 0):
                e, u = torch.linalg.eigh(factor / c2)
                s["P", corner, i] = u * (e - min(e.min(), 0) + epsilon) ** (-0.5 / len(shape)) @ u.T
            if t >= start:
                x = _along(x, i, s["P", corner, i])
        if t >= start:
            d[block] = x * d[block].norm() / (x.norm() + 1e-16) if grafting_config else x
    return w - lr * (d.view(w.shape) + weight_decay * w)


def soap(
    w,
    g,
    s,
    t,
    lr,
    weight_decay,
    betas=(0.95, 0.95),
    shampoo_beta=-1,
    eps=1e-8,
    precondition_frequency=10,
    max_precond_dim=10000,
    merge_dims=False,
    precondition_1d=False,
    normalize_grads=False,
    correct_bias=True,
):
    """The first moment is kept unrotated, so that a refresh leaves it alone."""
    t -= 1
    g = g.view(_merged(w.shape, max_precond_dim) if merge_dims else w.shape)
    sides = [i for i, side in enumerate(g.shape) if side <= max_precond_dim]
    if w.ndim == 1 and not precondition_1d:
        sides = []
    for i in sides:
        _average(s, f"GG{i}", shampoo_beta if shampoo_beta >= 0 else betas[1], _gram(g, i))
    if t == 0:
        s.update({f"Q{i}": torch.linalg.eigh(s[f"GG{i}"]).eigenvectors.flip(1) for i in sides})
        return w

    def rotated(x, back=False):
        for i in sides:
            x = _along(x, i, s[f"Q{i}"] if back else s[f"Q{i}"].T)
        return x

    m, v = _average(s, "M", betas[0], g), _average(s, "V", betas[1], rotated(g) ** 2)
    n = rotated(rotated(m) / (v.sqrt() + eps), back=True).reshape(w.shape)
    if normalize_grads:
        n = n / n.square().mean().sqrt()
    if correct_bias:
        n = n * math.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t)
    for i in sides if t % precondition_frequency == 0 else ():
        factor, q = s[f"GG{i}"], s[f"Q{i}"]
        order = (q.T @ factor @ q).diag().argsort(descending=True)
        s["V"] = s["V"].index_select(i, order)
        s[f"Q{i}"] = torch.linalg.qr(factor @ q[:, order]).Q
    return (1 - lr * weight_decay) * (w - lr * n)
