"""Each rule as its paper has it, for float64 tensors.

A formula takes the weight, the gradient, a dictionary of state that reads as zero at first, the number of
this step, and the group's options. It returns the new weight.
"""

import math
from collections import defaultdict
from types import SimpleNamespace

import torch


class Reference:
    """Steps float64 copies of `params` by a formula."""

    def __init__(self, formula, params, options):
        self.params = [p.detach().to("cpu", torch.float64, copy=True) for p in params]
        self._formula, self._options = formula, SimpleNamespace(**options)
        self._states = [defaultdict(lambda p=p: torch.zeros((), dtype=p.dtype)) for p in self.params]
        self._count = 0

    def step(self):
        self._count += 1
        for p, state in zip(self.params, self._states, strict=True):
            p.copy_(self._formula(p.clone(), p.grad, state, self._count, self._options))


def _average(s, name, x, beta):
    s[name] = beta * s[name] + (1 - beta) * x
    return s[name]


def _rms(x):
    return float(x.square().mean().sqrt())


def sgd(p, g, s, t, o):
    d = g + o.weight_decay * p
    if o.momentum:
        s["b"] = d if t == 1 else o.momentum * s["b"] + (1 - o.dampening) * d
        d = d + o.momentum * s["b"] if o.nesterov else s["b"]
    return p - o.lr * d


def adam(p, g, s, t, o):
    if o.decoupled_weight_decay:
        p = p * (1 - o.lr * o.weight_decay)
    else:
        g = g + o.weight_decay * p
    m, v = _average(s, "m", g, o.betas[0]), _average(s, "v", g * g, o.betas[1])
    if o.amsgrad:
        v = s["largest"] = torch.maximum(s["largest"], v)
    return p - o.lr * m / (1 - o.betas[0] ** t) / ((v / (1 - o.betas[1] ** t)).sqrt() + o.eps)


def lion(p, g, s, t, o):
    u = o.betas[0] * s["m"] + (1 - o.betas[0]) * g
    _average(s, "m", g, o.betas[1])
    return p - o.lr * (u.sign() + o.weight_decay * p)


def lamb(p, g, s, t, o):
    c1, c2 = (1 - beta**t if o.bias_correction else 1 for beta in o.betas)
    if not o.adam_w_mode:
        g = g + o.weight_decay * p
    m = s["m"] = o.betas[0] * s["m"] + (1 - o.betas[0] if o.grad_averaging else 1) * g
    v = _average(s, "v", g * g, o.betas[1])
    rate = o.lr
    if o.correction_outside:
        rate *= math.sqrt(c2) / c1
    else:
        m, v = m / c1, v / c2
    u = m / ((v + o.eps).sqrt() if o.eps_inside_sqrt else v.sqrt() + o.eps)
    if o.adam_w_mode:
        u = u + o.weight_decay * p
    if (o.weight_decay or o.use_nvlamb) and p.any() and u.any():
        rate *= min(max(float(p.norm() / u.norm()), o.min_coeff or 0), o.max_coeff or math.inf)
    return p - rate * u


def sophiag(p, g, s, t, o):
    """With the Hessian refreshed before every step."""
    m, h = _average(s, "m", g, o.betas[0]), _average(s, "h", g * g, o.betas[1])
    return p - o.lr * (m.sign() * (m.abs() / (o.rho * o.bs * h + 1e-15)).clamp(max=1) + o.weight_decay * p)


def schedule_free(p, g, s, t, o):
    """Keeps the average x itself, which the engine never stores."""
    rate = o.lr * min(1, t / max(1, o.warmup_steps))
    if hasattr(o, "betas"):
        beta = o.betas[0]
        g = g / ((_average(s, "v", g * g, o.betas[1]) / (1 - o.betas[1] ** t)).sqrt() + o.eps)
    else:
        beta = o.momentum
    s["z"] = s.get("z", p) - rate * (g + o.weight_decay * p)
    weight = t**o.r * rate**o.weight_lr_power
    s["weights"] = s["weights"] + weight
    return beta * _average(s, "x", s["z"], 1 - weight / s["weights"]) + (1 - beta) * s["z"]


def adafactor(p, g, s, t, o):
    beta2 = 1 - t**o.decay_rate
    added, floor = (0, o.eps[0]) if o.torch_form else (o.eps[0], 0)
    squares = g * g + added
    if p.ndim < 2:
        v = _average(s, "v", squares, beta2)
    else:
        rows = _average(s, "rows", squares.mean(-1, keepdim=True), beta2)
        columns = _average(s, "columns", squares.mean(-2, keepdim=True), beta2)
        v = rows * columns / rows.mean(-2, keepdim=True).clamp(min=floor)
    u = g / v.sqrt().clamp(min=floor)

    rate = o.lr
    if o.relative_step:
        rate = min(o.lr if o.torch_form else 1e-6 * t if o.warmup_init else 0.01, t**-0.5)
    if o.scale_parameter:
        rate *= max(o.eps[1], _rms(p))
    u = rate * u / max(1, _rms(u) / o.clip_threshold)
    if o.beta1 is not None:
        u = _average(s, "m", u, o.beta1)
    return p * (1 - (o.lr if o.torch_form else rate) * o.weight_decay) - u
