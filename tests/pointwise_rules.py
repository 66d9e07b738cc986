"""The one table of rules. A row gets every property test, and the comparison with its float64 formula."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import formulas
import schuss
from schuss import _engine


@dataclass(frozen=True)
class Rule:
    name: str  # as in a recipe
    cls: type
    formula: Callable
    options: dict
    variant: str = ""

    def __str__(self):
        return f"{self.name}-{self.variant}" if self.variant else self.name

    def make(self, params, **options):
        """An optimizer that is ready to step."""
        opt = self.cls(params, **{**self.options, **options})
        opt.train()
        return opt


def advance(opt, **arguments):
    """One step of any rule on the present gradients. Only SophiaG has a Hessian to refresh."""
    opt.update_hessian()
    opt.step(**arguments)


def _rule(name, cls, formula, variant="", **options):
    return Rule(name, cls, formula, {"lr": 0.01, "weight_decay": 0.1, **options}, variant)


_FREE = {"warmup_steps": 3, "r": 0.5}
_ABSOLUTE = {"relative_step": False, "scale_parameter": False}

# A variant is here if it stores other state or takes another path through the engine.
RULES = [
    _rule("sgd", schuss.SGD, formulas.sgd),
    _rule("sgd", schuss.SGD, formulas.sgd, "momentum", momentum=0.9, dampening=0.5),
    _rule("adam", schuss.Adam, formulas.adam, amsgrad=True),
    _rule("adamw", schuss.AdamW, formulas.adam),
    _rule("lion", schuss.Lion, formulas.lion),
    _rule("lamb", schuss.Lamb, formulas.lamb, max_grad_norm=None),
    _rule("sophiag", schuss.SophiaG, formulas.sophiag, bs=512),
    _rule("adamwschedulefree", schuss.AdamWScheduleFree, formulas.schedule_free, **_FREE),
    _rule("sgdschedulefree", schuss.SGDScheduleFree, formulas.schedule_free, **_FREE),
    _rule("adafactor", schuss.Adafactor, formulas.adafactor, **_ABSOLUTE),
    _rule("adafactor", schuss.Adafactor, formulas.adafactor, "momentum", lr=None, beta1=0.9),
    _rule("torch.adafactor", schuss.Adafactor, formulas.adafactor, torch_form=True),
    _rule("adagrad", schuss.Adagrad, formulas.adagrad, lr_decay=0.01, initial_accumulator_value=0.1),
    _rule("rmsprop", schuss.RMSprop, formulas.rmsprop, lr=1e-3, momentum=0.9, centered=True),
    _rule("nadam", schuss.NAdam, formulas.nadam, decoupled_weight_decay=True),
    _rule("radam", schuss.RAdam, formulas.radam),
    _rule("adamax", schuss.Adamax, formulas.adamax),
    _rule("adadelta", schuss.Adadelta, formulas.adadelta, lr=1.0),
    _rule("asgd", schuss.ASGD, formulas.asgd, lambd=0.1, t0=1),
    _rule("rprop", schuss.Rprop, formulas.rprop, step_sizes=(1e-4, 0.05)),
    _rule("ademamix", schuss.AdEMAMix, formulas.ademamix, t_alpha=5, t_beta3=50),
    _rule("stableadamw", schuss.StableAdamW, formulas.stableadamw),
    _rule(
        "radamschedulefree", schuss.RAdamScheduleFree, formulas.radam_schedule_free, silent_sgd_phase=False
    ),
    _rule("prodigy", schuss.Prodigy, formulas.prodigy, lr=1.0, d0=0.01, d_coef=100.0, growth_rate=1.01),
]

# The other names that configs use, each with the options that a rule above needs in order to be the same.
_IPEX = {"eps": 1e-8, "weight_decay": 0, "use_nvlamb": True}
ALIASES = {
    "apex.adam": ("adamw", {"weight_decay": 0}),
    "adam8bit": ("adamw", {"weight_decay": 0, "state_dtype": "int8"}),
    "skip_step_adamw": ("adamw", {"skip_sigma": 6}),
    "apex.sgd": ("sgd", {}),
    "lionw": ("lion", {}),
    "skip_step_lion": ("lion", {"skip_sigma": 6}),
    "apex.lamb": ("lamb", {"max_grad_norm": 1.0}),
    "ipex.lamb": ("lamb", _IPEX),
    "ipex.fusedlamb": ("lamb", _IPEX),
    "ds.fusedlamb": ("lamb", {**_IPEX, "min_coeff": 0.01, "max_coeff": 10, "correction_outside": True}),
}

every_rule = pytest.mark.parametrize("rule", RULES, ids=str)

# 1031 is prime, so a row ends in a partial vector and a partial block.
SHAPES = [(5, 1031), (2, 3, 7), (37,), ()]


def parameters(device="cpu", shapes=SHAPES, dtype=torch.float32):
    """The same values on every call."""
    generator = torch.Generator().manual_seed(1)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def set_gradients(params, step, scale=1.0):
    """Gradients that depend on `step` alone."""
    generator = torch.Generator().manual_seed(1000 + step)
    for p in params:
        p.grad = (scale * torch.randn(p.shape, generator=generator)).to(p)


def run(opt, steps):
    """Takes the steps with these numbers, and returns the optimizer."""
    for step in steps:
        set_gradients([p for group in opt.param_groups for p in group["params"]], step)
        advance(opt)
    return opt


def assert_follows_formula(rule, params, steps, limit=None):
    opt = rule.make(params, max_grad_norm=limit)
    reference = formulas.Reference(rule.formula, params, {**_engine.rule_defaults(rule.name), **opt.defaults})
    for step in range(steps):
        set_gradients(params, step)
        set_gradients(reference.params, step)
        if limit:
            torch.nn.utils.clip_grad_norm_(reference.params, limit)
        advance(opt)
        reference.step()
    # A step rounds the weight, which is of size 1, up to three times, and the errors may all point one way.
    bound = 3 * (steps + 2) * 2**-24
    for ours, exact in zip(params, reference.params, strict=True):
        torch.testing.assert_close(ours.detach().cpu().double(), exact, rtol=bound, atol=bound)
