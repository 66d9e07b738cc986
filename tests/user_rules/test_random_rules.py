"""Seeded random formulas, compiled, against the same function run by torch in float64."""

import math
import random

import pytest
import torch

import schuss
from conftest import slow_if_emulated
from own_rules import Eager, stable_adam
from support import give_gradients, random_parameters

# Each takes two tensors and a number between 0.1 and 1, and is smooth unless its jumps are at inputs.
OPERATIONS = [
    lambda x, y, k: x + y,
    lambda x, y, k: k - x * y,
    lambda x, y, k: x / (y.abs() + k),
    lambda x, y, k: -x / k + torch.square(y) / 3,
    lambda x, y, k: torch.sqrt(x * x + k) - (y.square() + 1).rsqrt(),
    lambda x, y, k: x.clamp(-k, 2 * k) + torch.clamp(y, max=x),
    lambda x, y, k: torch.minimum(x, y) - x.maximum(k * y),
    lambda x, y, k: torch.lerp(x, y, k) + x.lerp(y, torch.sigmoid(y)),
    lambda x, y, k: torch.exp(-x * x) + (y.abs() + k).log(),
    lambda x, y, k: x.tanh() * torch.expm1(y.tanh()) + torch.log1p(x.abs()),
    lambda x, y, k: torch.atan2(x, y.abs() + k),
    lambda x, y, k: (x.abs() + 1) ** k + k ** y.tanh() + x.tanh() ** 3,
    lambda x, y, k: torch.pow(x.square() + 0.5, y.tanh()) + (y.abs() + 1) ** -0.5,
    lambda x, y, k: torch.where(x > y, x, y * 1.0) + (x <= k) * (x - k),
    lambda x, y, k: x.sign() * x.abs().clamp_max(1) + torch.addcmul(x, x, y, value=k),
    lambda x, y, k: x - y.mean(),
    lambda x, y, k: x / (1 + torch.norm(y) * k),
    lambda x, y, k: x * torch.tanh(torch.sum(y * y) * 1e-4) + torch.linalg.vector_norm(x, 1) / x.numel(),
    lambda x, y, k: x if k > 0.5 else y,
]
NUMBERS = [
    lambda a, b, t: a,
    lambda a, b, t: 0.3,
    lambda a, b, t: 1 - 0.9 * b**t,
    lambda a, b, t: math.sqrt(a * b),
    lambda a, b, t: max(a, 1 / t),
    lambda a, b, t: 0.6 + 0.4 * math.cos(math.pi * t / 7) * math.exp(-b),
]


def random_rule(seed, every=5):
    """The rules of `every` seeds in a row have all operations between them."""
    rng = random.Random(seed)
    fields = {f"field{i}": "signed" for i in range(rng.randint(0, 4))}
    chosen = [*OPERATIONS[seed % every :: every], *rng.choices(OPERATIONS, k=4)]
    program = [
        (op, rng.random(), rng.random(), rng.choice(NUMBERS)) for op in rng.sample(chosen, len(chosen))
    ]
    stored = {rng.randrange(len(program)): field for field in fields}

    def function(g, p, s, t, *, a=0.7, b=0.4):
        values = [g, p, *(getattr(s, field) for field in fields)]
        for line, (operation, x, y, number) in enumerate(program):
            operands = (values[int(where * len(values))] for where in (x, y))
            values.append(operation(*operands, number(a, b, t)).clamp(-4, 4))
            if line in stored:
                setattr(s, stored[line], 0.5 * values[-1])
        return sum(values[-len(program) :]) / len(program)

    function.__name__ = f"random_{seed}_{every}"
    return schuss.rule(**fields)(function), fields


@pytest.mark.parametrize(
    ("seed", "every"),
    [
        *(pytest.param(seed, 2, marks=slow_if_emulated) for seed in range(2)),
        *(pytest.param(seed, 5, marks=pytest.mark.slow) for seed in range(15)),
    ],
)
def test_a_random_formula_follows_float64(seed, every, device):
    function, fields = random_rule(seed, every)
    params = random_parameters([(1,), (17,), (3, 1031)], device)
    opt = schuss.Optimizer(params, function.__name__, lr=0.1, weight_decay=0.1, a=0.2)
    eager = Eager(params, function, fields, 0.1, 0.1, a=0.2)
    for _ in range(3):
        give_gradients(params)
        opt.step()
        eager.step(params)

    # Values stay below 4, where a rounding is 2e-7, and some dozens of them are amplified up to tenfold.
    for p, weight, state in zip(params, eager.weights, eager.states, strict=True):
        torch.testing.assert_close(p.detach().cpu().double(), weight, rtol=0, atol=1e-5)
        for field in fields:
            torch.testing.assert_close(
                opt.state[p][field].cpu().double(), getattr(state, field), rtol=0, atol=3e-5
            )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_check_rule_passes_a_random_formula(seed):
    schuss.check_rule(random_rule(seed)[0], b=0.9)


def test_check_rule_prints_passes_and_bytes(capsys):
    schuss.check_rule(stable_adam, eps=1e-4)

    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "stable_adam: 2 passes"
    # The first reads g and v, and the second reads g and rewrites p, m and v.
    assert lines[1] == "  float32 weights, fp32 state: 36.0 bytes per element, agrees with float64"
    assert len(lines) == 5


def test_check_rule_finds_what_tracing_has_fixed_and_a_wrong_kind():
    outside = {"factor": 1.0}

    @schuss.rule(total="nonnegative")
    def doubtful(g, p, s, t, *, signed=False):
        s.total = s.total + (g if signed else g.abs())
        return outside["factor"] * g

    with pytest.raises(AssertionError, match=r"'total' becomes negative.*\"signed\""):
        schuss.check_rule(doubtful, signed=True)
    outside["factor"] = 1.001
    with pytest.raises(AssertionError, match=r"test_random_rules.py:\d+: .* step 1 .* the weight has"):
        schuss.check_rule(doubtful)
    with pytest.raises(TypeError, match="'sined' is not an option of 'doubtful'"):
        schuss.check_rule(doubtful, sined=True)
    with pytest.raises(TypeError, match=r"takes a function that has @schuss\.rule"):
        schuss.check_rule(lambda g, p, s, t: g)
