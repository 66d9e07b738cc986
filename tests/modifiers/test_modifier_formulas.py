"""Each modifier with each rule, against its formula in float64."""

import re
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

import formulas
import schuss
from matrix.matrix_rules import RULES as MATRIX_RULES
from matrix.matrix_rules import gradient
from matrix.matrix_rules import parameters as matrices
from pointwise_rules import RULES, advance, every_rule, parameters, run, set_gradients
from schuss import _engine
from support import assert_same_bits, master_of, snapshot

MODIFIERS = {
    "caution": {"caution": True},
    "cautious_wd": {"cautious_wd": True},
    "hyperball": {"hyperball": True},
    "ema": {"ema_decay": 0.75},
    "all": {"caution": True, "cautious_wd": True, "ema_decay": 0.75},
    "cautious_hyperball": {"caution": True, "hyperball": True},
}
every_modifier = pytest.mark.parametrize("options", MODIFIERS.values(), ids=MODIFIERS)
ADAMW = next(rule for rule in RULES if rule.name == "adamw")


def modified(p, g, keep, change, start, lr, options):
    if options.get("caution"):
        mask = (change * g > 0).double()
        change = change * mask / mask.mean().clamp(min=1e-3)
    if options.get("cautious_wd"):
        keep = 1 - (1 - keep) * (change * p >= 0).double()
    if not options.get("hyperball") or p.ndim < 2:
        return keep * p - change

    def norm(x):
        return x.norm(dim=(1, 2), keepdim=True) if x.ndim == 3 else x.norm()

    q = p - lr * norm(start) * change / norm(change).clamp(min=1e-300)
    return q * norm(start) / norm(q)


def assert_follows(opt, params, options, step, bound):
    """`step` takes one, and gives each parameter's gradient, `keep` and `change` in float64."""
    starts = [p.detach().cpu().double() for p in params]
    weights, averages = list(starts), list(starts)
    for number in range(4):
        for i, (g, keep, change) in enumerate(step(number, weights)):
            weights[i] = modified(weights[i], g, keep, change, starts[i], opt.defaults["lr"], options)
            averages[i] = 0.75 * averages[i] + 0.25 * weights[i]
    for p, weight, average in zip(params, weights, averages, strict=True):
        torch.testing.assert_close(p.detach().cpu().double(), weight, rtol=bound, atol=bound)
        if "ema_decay" in options:
            torch.testing.assert_close(
                opt.state[p]["ema_params"].cpu().double(), average, rtol=bound, atol=bound
            )


def decays_the_weight(rule, settings):
    """Whether the formula's decay scales the weight and does nothing else."""
    always = re.search("adamw$|lion|sophiag|adafactor|ademamix", rule.name) is not None
    return settings.get("decoupled_weight_decay", settings.get("decouple", always))


@every_modifier
@every_rule
def test_a_pointwise_rule_follows_the_formula_or_refuses(rule, options, device):
    params = parameters(device)
    settings = {**_engine.rule_defaults(rule.name), **rule.make(parameters()).defaults}
    in_keep = decays_the_weight(rule, settings)
    refused = {
        key: bool(re.search("schedulefree|asgd|prodigy", rule.name)) for key in options.keys() - {"ema_decay"}
    }
    if options.get("cautious_wd"):
        refused["cautious_wd"] |= not in_keep
    if options.get("hyperball"):
        refused["hyperball"] |= settings["lr"] is None
    if any(refused.values()):
        with pytest.raises(ValueError, match="|".join(f"'{key}' cannot" for key in refused if refused[key])):
            rule.make(params, **options)
        return

    opt = rule.make(params, **options)
    variants = [SimpleNamespace(**settings), SimpleNamespace(**{**settings, "weight_decay": 0})]
    states = [[defaultdict(lambda: torch.zeros((), dtype=torch.float64)) for _ in params] for _ in variants]

    def step(number, weights):
        set_gradients(params, number)
        advance(opt)
        grads = [p.grad.cpu().double() for p in params]
        results = [
            formulas.new_weights(rule.formula, weights, grads, own, number + 1, variant)
            for own, variant in zip(states, variants, strict=True)
        ]
        for g, weight, after, undecayed in zip(grads, list(weights), *results, strict=True):
            change = weight - (undecayed if in_keep else after)
            yield g, (after + change) / weight if in_keep else 1, change

    assert_follows(opt, params, options, step, 2e-6)


@every_modifier
@pytest.mark.parametrize("rule", MATRIX_RULES.values(), ids=MATRIX_RULES)
def test_a_matrix_rule_follows_the_formula(rule, options, device):
    params, zeros = matrices(device, rule.shapes), matrices(device, rule.shapes)
    opt, plain = rule.make(params, **options), rule.make(zeros)

    def step(number, weights):
        # These rules do not read the weight, so from zero they leave minus their change.
        for i, (p, zero) in enumerate(zip(params, zeros, strict=True)):
            zero.detach().zero_()
            p.grad = zero.grad = gradient(p.shape, number, i).to(device)
        opt.step()
        plain.step()
        for zero in zeros:
            keep = 1 - 0.05 * 0.1 if plain.state[zero]["step"] > 0 else 1
            yield zero.grad.cpu().double(), keep, -zero.detach().cpu().double()

    assert_follows(opt, params, options, step, 2e-6)


@every_modifier
@pytest.mark.parametrize("state_dtype", ["fp32", "bf16", "int8"])
def test_the_moments_are_those_without_it_and_a_master_is_an_fp32_weight(options, state_dtype, device):
    def trained(dtype, **more):
        params = [p.detach().bfloat16().to(dtype) for p in parameters(device, [(16, 512), (3, 5, 300), (7,)])]
        opt = ADAMW.make(params, state_dtype=state_dtype, metrics_every=2, **more)
        for step in range(3):
            set_gradients(params, step)
            for p in params:
                p.grad.copy_(p.grad.bfloat16())
            opt.step()
        return opt, params

    (narrow, halves), (wide, floats) = trained(torch.bfloat16, **options), trained(torch.float32, **options)
    for half, full in zip(halves, floats, strict=True):
        assert_same_bits(master_of(narrow, half), full)
    plain, ours = snapshot(trained(torch.float32)[0]), snapshot(wide)
    moments = [key for key in plain if "exp_avg" in key]
    assert_same_bits({key: ours[key] for key in moments}, {key: plain[key] for key in moments})


@every_modifier
def test_no_bit_depends_on_threads_or_the_instruction_set(options, monkeypatch):
    outcomes = []
    for threads, instruction_set in enumerate(_engine.instruction_sets(), start=1):
        monkeypatch.setenv("SCHUSS_ISA", instruction_set)
        torch.set_num_threads(threads)
        params = parameters("cpu", [(2, 300, 257), (131, 1031)])
        outcomes.append(snapshot(run(ADAMW.make(params, **options), range(2))))
        assert_same_bits(outcomes[-1], outcomes[0])


@every_modifier
def test_a_skipped_step_changes_nothing(options, device):
    params = parameters(device)
    opt = run(ADAMW.make(params, skip_nonfinite=True, **options), range(2))
    before = snapshot(opt)
    params[1].grad.fill_(torch.nan)
    with pytest.warns(RuntimeWarning, match="skipped"):  # noqa: PT031
        opt.step()
        opt.metrics()
    assert_same_bits(snapshot(opt), before)


def test_hyperball_holds_each_norm_over_many_steps_in_bf16(device):
    params = parameters(device, [(3, 16, 32)], torch.bfloat16)
    params[0].detach()[1] *= 4
    norms = params[0].detach().float().norm(dim=(1, 2))
    opt = run(ADAMW.make(params, lr=0.05, hyperball=True, master="stochastic"), range(100))
    torch.testing.assert_close(opt.state[params[0]]["hyperball_R"], norms)
    torch.testing.assert_close(params[0].detach().float().norm(dim=(1, 2)), norms, rtol=1e-3, atol=0)


def test_signs_are_compared_where_a_product_would_underflow(device):
    p = torch.tensor([1e-30, -1e-30, 1e-30], device=device)
    p.grad = torch.tensor([1e-30, 1e-30, 0], device=device)
    schuss.Lion([p], lr=1e-32, weight_decay=5e31, caution=True, cautious_wd=True).step()
    # Two of three elements are kept. The last has no update, and so decays.
    expected = torch.tensor([0.5e-30 - 1.5e-32, -1e-30 - 1.5e-32, 0.5e-30])
    torch.testing.assert_close(p.cpu(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hyperball": True, "cautious_wd": True}, "takes the place of weight decay"),
        ({"hyperball": True, "corrected_weight_decay": True}, "takes the place of weight decay"),
        ({"corrected_weight_decay": True, "lr": 0}, "max_lr_snapshot"),
        ({"ema_decay": 1.5}, "ema_decay"),
        ({"momentum_schedule": {"name": "cosine", "warmup_steps": 777, "total_steps": 9999}}, "not a factor"),
        (
            {"beta2_schedule": {"shape": "linear", "start": 0.5, "end": 0.6, "length": 9, "hold": False}},
            "below 1",
        ),
        ({"rule": "sgd", "beta2_schedule": 0.9}, "has no second beta"),
        ({"rule": "adamwschedulefree", "momentum_schedule": 0.9}, "has no momentum"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        schuss.Optimizer(parameters(), **options)
