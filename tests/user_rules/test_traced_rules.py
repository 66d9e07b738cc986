"""A rule written in Python gets the whole engine."""

import copy
import math
from typing import Literal

import pytest
import torch

import schuss
from conftest import slow_if_emulated
from own_rules import MOMENTS, Eager, example, python_adamw, stable_adam
from schuss._step import offload
from support import assert_near, assert_same_bits, give_gradients, random_parameters, snapshot, twins_of

SHAPES = [(0,), (1,), (3, 1031), (16, 512), (2, 5, 300)]
RAMP = {"shape": "linear", "start": 0.5, "end": 0.9, "length": 3}
BF16, FP16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}


def case(name, *marks, **options):
    return pytest.param(options, id=name, marks=[*marks, *slow_if_emulated])


FEATURES = [
    case("plain"),
    case("clipping", max_grad_norm=0.5, maximize=True, loss_scale=4.0),
    case("everything", max_grad_norm_ratio=1.5, metrics_every=1, skip_sigma=6, caution=True, ema_decay=0.9),
    case(
        "schedules", schedule=RAMP, momentum_schedule=RAMP, beta2_schedule=RAMP, corrected_weight_decay=True
    ),
    case("cautious_wd", cautious_wd=True),
    case("hyperball", hyperball=True),
    case("fp16", **FP16, state_dtype="bf16"),
    case("split", **BF16),
    case("stochastic", **BF16, master="stochastic", state_dtype="bf16"),
    case("split8", **BF16, master="split8", state_dtype="int8"),
    case("int8", pytest.mark.slow, state_dtype="int8"),
]


def trained(rule, device="cpu", dtype=torch.float32, steps=4, **options):
    torch.manual_seed(0)
    params = random_parameters(SHAPES, device, dtype)
    opt = schuss.Optimizer(params, rule, **{"lr": 0.01, "weight_decay": 0.1, **options})
    for _ in range(steps):
        give_gradients(params)
        opt.step()
    return opt


@pytest.mark.parametrize("options", FEATURES)
def test_adamw_in_python_gives_the_bits_of_the_built_in_rule(options, device):
    ours, built_in = trained(python_adamw.__name__, device, **options), trained("adamw", device, **options)

    assert_same_bits(snapshot(ours), snapshot(built_in))
    assert repr(ours.metrics()) == repr(built_in.metrics())  # An empty tensor has a NaN.


def test_a_rule_with_a_sum_follows_its_function_as_the_options_change(device):
    params = random_parameters(SHAPES[1:], device)
    opt = schuss.Optimizer(params, "stable_adam", lr=0.01, weight_decay=0.1)
    eager = Eager(params, stable_adam, MOMENTS, 0.01, 0.1)
    for step in range(10):
        eager.options = {"betas": (0.9 - step / 50, 0.99), "eps": 10.0 ** -(step % 5)}
        opt.param_groups[0].update(eager.options)
        give_gradients(params, scale=1 + step % 3)
        opt.step()
        eager.step(params)
    assert_near(params, [weight.float() for weight in eager.weights])


@pytest.mark.parametrize("option", ["in_backward", "offload"])
def test_it_runs_in_backward_and_offloaded(option, monkeypatch):
    monkeypatch.setattr(offload, "is_remote", lambda tensor: True)

    def run(**options):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(9, 70), torch.nn.Linear(70, 3))
        opt = schuss.Optimizer(model.parameters(), "stable_adam", **options)
        for _ in range(3):
            model(torch.randn(4, 9)).square().sum().backward()
            opt.step()
            opt.zero_grad()
        return snapshot(opt)

    assert_same_bits(run(**{option: True}), run())


def test_a_recipe_mixes_it_with_other_rules_and_the_run_resumes(tmp_path):
    groups = [{"role": "bias", "rule": "python_adamw"}, {"role": "norm", "rule": "lion"}]
    recipe = {"rule": "Stable_Adam", "betas": ["0.8", 0.9], "state_dtype": "int8", "groups": groups}

    def start():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 80), torch.nn.LayerNorm(80)).bfloat16()
        return model, schuss.build(model, recipe)

    def train(model, opt, steps):
        for step in steps:
            torch.manual_seed(step)
            give_gradients(list(model.parameters()))
            opt.step()
        return snapshot(opt)

    model, opt = start()
    train(model, opt, range(2))
    schuss.save_checkpoint(tmp_path / "run", model, opt)
    state_bytes = sum(t.nbytes for state in opt.state.values() for t in state.values())
    pickled = copy.deepcopy((model, opt))
    expected = train(model, opt, range(2, 4))

    model, opt = start()
    schuss.load_checkpoint(tmp_path / "run", model, opt)
    assert_same_bits(train(model, opt, range(2, 4)), expected)
    assert_same_bits(train(*pickled, range(2, 4)), expected)
    assert sum(group.state_bytes for group in schuss.plan(model, recipe).groups) == state_bytes
    assert {group["rule"] for group in opt.param_groups} == {"stable_adam", "python_adamw", "lion"}


KINDS = {"average": "signed", "start": "weight", "idle": "nonnegative"}


@schuss.rule(**KINDS)
def kitchen_sink(
    g,
    p,
    s,
    t,
    *,
    lr=0.1,
    momentum=0.9,
    nesterov=False,
    limit=None,
    kind: Literal["sign", "soft", "plain"] = "plain",
    warmup=3,
):
    s.average.mul_(momentum).add_(g, alpha=1 - momentum)
    u = torch.lerp(g, s.average, momentum) if nesterov is True else s.average.clone()
    if limit is not None:
        u.clamp_(-limit, limit)
    if kind != "plain":
        u = u.sign() if kind == "sign" else torch.tanh(u)
    agrees = (u * g > 0) & ~(p.abs() < 0.1)
    u *= agrees.to(u.dtype) / (agrees.sum() / agrees.numel() + torch.tensor(lr))
    u -= (u.mean() + g.sum() * 1e-3 + p.norm(p=1) * 1e-4 + (s.start - p).norm()) / (1 + (g - g.mean()).norm())
    u += 0.01 * float(t % 2 == 0) * (p - s.start) + g.ndim * torch.full_like(g, math.cos(t)) * 0.01
    u += 0.01 * torch.add(input=g, other=s.average.to(g.dtype, copy=True).mul_(2))
    u += 0.01 * (torch.tensor(0.5).where(agrees, g) + ((t > 1) & (t < 4)) * (agrees + (g > 1)))
    return u * min(1.0, t / warmup)


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": True, "limit": 0.1, "kind": "soft"}, {"kind": "sign", "limit": math.inf}],
    ids=str,
)
def test_flags_branches_in_place_operations_and_many_sums_work(options):
    params = random_parameters(SHAPES[1:])
    opt = schuss.Optimizer(params, "kitchen_sink", metrics_every=1, **options)
    eager = Eager(params, kitchen_sink, KINDS, 0.1, **options)
    for _ in range(5):
        give_gradients(params)
        opt.step()
        eager.step(params)

    assert_near(params, [weight.float() for weight in eager.weights])
    assert opt.metrics()["idle/0.norm"] == 0


def follows(name, make_reference, **options):
    example(name)
    params = random_parameters([*SHAPES[1:], (40,)])
    twins = twins_of(params, torch.float64)
    ours, reference = schuss.Optimizer(params, name, **options), make_reference(twins, **options)
    for step in range(20):
        give_gradients(params, twins, scale=0.01 * 10 ** (step % 3))
        ours.step()
        reference.step()
    assert_near(params, [twin.float() for twin in twins])


@pytest.mark.parametrize("options", [{}, {"lr": 0.01, "weight_decay": 0.1, "a": 1.1, "b": 2.0}], ids=str)
def test_the_adam_atan2_example_follows_its_package(options):
    follows("adam_atan2", pytest.importorskip("adam_atan2_pytorch").AdamAtan2, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"weight_decay": 0.1, "clip_exp": None, "eps": 0.1}, {"weight_decay": 0.1, "decoupled": True}],
)
def test_the_adopt_example_follows_timm(options):
    follows("adopt", pytest.importorskip("timm.optim").Adopt, **options)


@pytest.mark.parametrize("options", [{}, {"optimize_1d": True}, {"weight_decay": 0.1, "lr_1d_factor": 0.5}])
def test_the_mars_example_follows_timm(options):
    follows("mars", pytest.importorskip("timm.optim").Mars, **options)
