"""Users' rules that several tests share, since each takes seconds to compile, and their reference."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch

import schuss
from schuss._tools.bench.suites import user_rules

EXAMPLES = Path(__file__).parents[1] / "examples" / "rules"
MOMENTS = {"exp_avg": "signed", "exp_avg_sq": "nonnegative"}

python_adamw = schuss.rule(**MOMENTS)(user_rules.python_adamw)


@schuss.rule(**MOMENTS)
def stable_adam(g, p, s, t, *, betas=(0.9, 0.99), eps=1e-6):
    s.exp_avg = betas[0] * s.exp_avg + (1 - betas[0]) * g
    s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * g * g
    v = s.exp_avg_sq / (1 - betas[1] ** t)
    spike = (g * g / v.clamp(min=eps**2)).mean().sqrt()
    return s.exp_avg / (1 - betas[0] ** t) / (torch.sqrt(v) + eps) / spike.clamp(min=1)


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


class Eager:
    """Runs a rule's function in float64, as the manual says that the engine does."""

    def __init__(self, params, function, kinds, lr, weight_decay=0.0, **options):
        self.weights = [p.detach().double().cpu() for p in params]
        self.states = [
            SimpleNamespace(**{name: w * (kind == "weight") for name, kind in kinds.items()})
            for w in self.weights
        ]
        self.function, self.options = function, options
        self.lr, self.weight_decay, self.t = lr, weight_decay, 0

    def step(self, params):
        self.t += 1
        for p, weight, state in zip(params, self.weights, self.states, strict=True):
            u = self.function(p.grad.double().cpu(), weight.clone(), state, self.t, **self.options)
            weight.mul_(1 - self.lr * self.weight_decay).sub_(self.lr * u)
