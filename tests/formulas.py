"""Each rule as its paper has it, for float64 tensors.

A formula takes the weight, the gradient, a dictionary of state that reads as zero at first, the number of
this step, and the group's options. It returns the new weight. One that needs sums over all tensors is a
generator: it yields its own terms, is sent their totals, and yields the new weight.
"""

import inspect
import math
from collections import defaultdict
from types import SimpleNamespace

import torch


def new_weights(formula, weights, grads, states, t, options):
    results = [formula(p.clone(), g, s, t, options) for p, g, s in zip(weights, grads, states, strict=True)]
    if not inspect.isgeneratorfunction(formula):
        return results
    totals = [sum(terms) for terms in zip(*map(next, results), strict=True)]
    return [result.send(totals) for result in results]


class Reference:
    """Steps float64 copies of `params` by a formula."""

    def __init__(self, formula, params, options):
        self.params = [p.detach().to("cpu", torch.float64, copy=True) for p in params]
        self._formula, self._options = formula, SimpleNamespace(**options)
        self._states = [defaultdict(lambda p=p: torch.zeros((), dtype=p.dtype)) for p in self.params]
        self._count = 0

    def step(self):
        self._count += 1
        grads = [p.grad for p in self.params]
        results = new_weights(self._formula, self.params, grads, self._states, self._count, self._options)
        for p, result in zip(self.params, results, strict=True):
            p.copy_(result)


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


def _decayed(p, g, o):
    """The weight and the gradient after torch's two kinds of decay."""
    if getattr(o, "decoupled_weight_decay", False):
        return p * (1 - o.lr * o.weight_decay), g
    return p, g + o.weight_decay * p


def _moments(s, g, t, o):
    """Adam's, with their bias corrected."""
    m, v = _average(s, "m", g, o.betas[0]), _average(s, "v", g * g, o.betas[1])
    return m / (1 - o.betas[0] ** t), v / (1 - o.betas[1] ** t)


def adagrad(p, g, s, t, o):
    p, g = _decayed(p, g, o)
    s["sum"] = s["sum"] + g * g
    return p - o.lr / (1 + (t - 1) * o.lr_decay) * g / (
        (o.initial_accumulator_value + s["sum"]).sqrt() + o.eps
    )


def rmsprop(p, g, s, t, o):
    p, g = _decayed(p, g, o)
    variance = _average(s, "v", g * g, o.alpha) - (_average(s, "a", g, o.alpha) ** 2 if o.centered else 0)
    s["b"] = o.momentum * s["b"] + g / (variance.sqrt() + o.eps)
    return p - o.lr * s["b"]


def nadam(p, g, s, t, o):
    p, g = _decayed(p, g, o)
    now, then = (o.betas[0] * (1 - 0.5 * 0.96 ** (i * o.momentum_decay)) for i in (t, t + 1))
    product = s["product"] = s.get("product", 1) * now
    _, v = _moments(s, g, t, o)
    return p - o.lr * ((1 - now) * g / (1 - product) + then * s["m"] / (1 - product * then)) / (
        v.sqrt() + o.eps
    )


def _rectification(beta2, t, threshold):
    """RAdam's factor, or None while the variance is not tractable."""
    top = 2 / (1 - beta2) - 1
    rho = top - 2 * t * beta2**t / (1 - beta2**t)
    return math.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho)) if rho > threshold else None


def radam(p, g, s, t, o):
    p, g = _decayed(p, g, o)
    m, _ = _moments(s, g, t, o)
    if factor := _rectification(o.betas[1], t, 5):
        m = m * factor * math.sqrt(1 - o.betas[1] ** t) / (s["v"].sqrt() + o.eps)
    return p - o.lr * m


def adamax(p, g, s, t, o):
    p, g = _decayed(p, g, o)
    s["w"] = torch.maximum(o.betas[1] * s["w"], g.abs() + o.eps)
    return p - o.lr / (1 - o.betas[0] ** t) * _average(s, "m", g, o.betas[0]) / s["w"]


def adadelta(p, g, s, t, o):
    p, g = _decayed(p, g, o)
    delta = g * (s["a"] + o.eps).sqrt() / (_average(s, "v", g * g, o.rho) + o.eps).sqrt()
    _average(s, "a", delta * delta, o.rho)
    return p - o.lr * delta


def asgd(p, g, s, t, o):
    """Without the average, which the weight does not depend on."""
    p, g = _decayed(p, g, o)
    eta, s["eta"] = s.get("eta", o.lr), o.lr / (1 + o.lambd * o.lr * t) ** o.alpha
    return p * (1 - o.lambd * eta) - eta * g


def rprop(p, g, s, t, o):
    p, g = _decayed(p, g, o)
    agreement = (g * s["previous"]).sign().long()
    s["size"] = (s.get("size", o.lr) * p.new_tensor([1, o.etas[1], o.etas[0]])[agreement]).clamp(
        *o.step_sizes
    )
    s["previous"] = g * (agreement >= 0)
    return p - s["size"] * s["previous"].sign()


def ademamix(p, g, s, t, o):
    alpha, beta3 = o.alpha * min(1, t / (o.t_alpha or 1)), o.betas[2]
    if o.t_beta3 and t < o.t_beta3:
        beta3 = math.exp(1 / ((1 - t / o.t_beta3) / math.log(o.betas[0]) + t / o.t_beta3 / math.log(beta3)))
    m, v = _moments(s, g, t, o)
    return p - o.lr * ((m + alpha * _average(s, "slow", g, beta3)) / (v.sqrt() + o.eps) + o.weight_decay * p)


def stableadamw(p, g, s, t, o):
    """The paper folds the bias correction into the betas."""
    first, second = (beta * (1 - beta ** (t - 1)) / (1 - beta**t) for beta in o.betas)
    m, v = _average(s, "m", g, first), _average(s, "v", g * g, second)
    rate = o.lr / max(1, _rms(g / v.sqrt().clamp(min=o.eps)))
    return p * (1 - rate / (o.max_lr if o.decouple_lr else 1) * o.weight_decay) - rate * m / (
        v.sqrt() + o.eps
    )


def radam_schedule_free(p, g, s, t, o):
    v = _average(s, "v", g * g, o.betas[1])
    factor = _rectification(o.betas[1], t, 4)
    if factor:
        g = g / ((v / (1 - o.betas[1] ** t)).sqrt() + o.eps)
    rate = o.lr * (factor or float(not o.silent_sgd_phase))
    s["z"] = s.get("z", p) - rate * (g + o.weight_decay * p)
    s["largest"] = max(s["largest"], rate)
    weight = t**o.r * s["largest"] ** o.weight_lr_power
    s["weights"] = s["weights"] + weight
    if not s["weights"]:
        return p
    return o.betas[0] * _average(s, "x", s["z"], 1 - weight / s["weights"]) + (1 - o.betas[0]) * s["z"]


def prodigy(p, g, s, t, o):
    """Each tensor keeps its own copy of what they all share."""
    d, beta3 = s.get("d", o.d0), o.beta3 or math.sqrt(o.betas[1])
    rate = d * o.lr * (math.sqrt(1 - o.betas[1] ** t) / (1 - o.betas[0] ** t) if o.use_bias_correction else 1)
    if not o.decouple:
        g = g + o.weight_decay * p
    m, v = _average(s, "m", d * g, o.betas[0]), _average(s, "v", (d * g) ** 2, o.betas[1])
    s["s"] = beta3 * s["s"] + d / o.d0 * (d if o.safeguard_warmup else rate) * g
    product, length = yield (g * (s.setdefault("p0", p) - p)).sum(), s["s"].abs().sum()
    s["numerator"] = beta3 * s["numerator"] + d / o.d0 * rate * product
    estimate = float(o.d_coef * s["numerator"] / length)
    s["largest"] = max(s.get("largest", o.d0), estimate)
    s["d"] = min(s["largest"], (max(d, estimate) if d == o.d0 else d) * o.growth_rate)
    yield p * (1 - o.decouple * rate * o.weight_decay) - rate * m / (v.sqrt() + s["d"] * o.eps)
