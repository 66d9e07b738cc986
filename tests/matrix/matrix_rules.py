"""The table of matrix rules, and how their tests train and compare."""

from dataclasses import dataclass

import pytest
import torch

import schuss
from support import parameters_of

# With sides at most one apart, a single gradient settles SOAP's bases, and rounding does not choose them.
SHAPES = ((4, 5), (5, 4), (6, 6))
# GaLore's moments at a rank of 32 are large enough for 8 bits.
LARGE = ((40, 130), (4, 5))
RATES = {"lr": 0.05, "weight_decay": 0.1}


@dataclass(frozen=True)
class Rule:
    name: str
    options: dict
    shapes: tuple = SHAPES

    def make(self, params, **options):
        return schuss.Optimizer(params, self.name, **{**RATES, **self.options, **options})

    def on(self, device, shapes=None, **options):
        return self.make(parameters(device, shapes or self.shapes), **options)


_GALORE = {"rank": 3, "update_proj_gap": 3}
_SHAMPOO = {"max_preconditioner_dim": 8, "precondition_frequency": 3, "betas": (0.9, 0.99)}
RULES = {
    rule.name: rule
    for rule in (
        Rule("muon", {"ns_dtype": "fp32"}),
        Rule("normuon", {"ns_dtype": "fp32"}),
        Rule("dion", {"rank_fraction": 0.5}),
        Rule("dion2", {"fraction": 0.5, "ns_dtype": "fp32"}),
        Rule("shampoo", _SHAMPOO),
        Rule("soap", {"precondition_frequency": 3}),
        Rule("galore_adamw", _GALORE),
        Rule("galore_adamw8bit", {**_GALORE, "rank": 32}, LARGE),
        Rule("galore_adafactor", {**_GALORE, "relative_step": False, "scale_parameter": False, "beta1": 0.5}),
    )
}
NANOCHAT_ITERATION = {"ns_coefficients": "polar_express", "ns_margin": 1.01, "eps": 1e-6, "ns_dtype": "fp32"}
NANOCHAT_STAGES = {"row_equilibrate": True, "renormalize": True, "beta2": 0.9}
NANOCHAT = Rule("muon", NANOCHAT_ITERATION | NANOCHAT_STAGES)
every_rule = pytest.mark.parametrize("rule", [*RULES.values(), NANOCHAT], ids=[*RULES, "nanochat"])


def noise(shape, *seeds):
    """Normal numbers that every floating-point type holds exactly."""
    generator = torch.Generator().manual_seed(hash(seeds) % 2**31)
    return torch.randn(shape, generator=generator).bfloat16().half().float()


def parameters(device, shapes=SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter((noise(shape, -5, i) / 8).to(device, dtype)) for i, shape in enumerate(shapes)]


def gradient(shape, step, number=0):
    """Its size changes from step to step, since several rules ignore a size that stays the same."""
    return noise(shape, step, number) * 2 ** (step % 3)


def set_gradients(opt, step, edit=lambda grad: grad):
    for number, p in enumerate(parameters_of(opt)):
        p.grad = torch.empty_like(p).copy_(edit(gradient(p.shape, step, number)))


def run(opt, steps, edit=lambda grad: grad):
    for step in steps:
        set_gradients(opt, step, edit)
        opt.step()
    return opt


def error(actual, expected, start=0):
    """The distance between two tensors, as a share of how far the second has moved from `start`."""
    actual, expected, start = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected, start))
    return float((actual - expected).norm() / (expected - start).norm())


def errors(opt, reference):
    """For each parameter of two optimizers that began from `parameters`."""
    ours, theirs = parameters_of(opt), parameters_of(reference)
    return list(map(error, ours, theirs, parameters("cpu", [p.shape for p in theirs])))


def assert_same_course(opt, reference, limit=1e-4):
    assert all(found < limit for found in errors(opt, reference)), errors(opt, reference)


def orthogonalise(matrix, device, **options):
    """What Muon's iteration makes of a matrix."""
    p = torch.nn.Parameter(torch.zeros(matrix.shape, device=device))
    p.grad = matrix.to(device)
    schuss.Muon([p], lr=1, momentum=0, adjust_lr_fn="none", **options).step()
    return -p.detach().cpu()
