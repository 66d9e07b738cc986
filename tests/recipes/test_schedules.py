"""Schedules give the values of the packages that define them."""

import random

import pytest
import torch
from transformers import get_scheduler

import schuss

STEPS = 60


def rates_of(make_scheduler, steps=STEPS):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    scheduler = make_scheduler(optimizer)
    rates = []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def assert_follows(schedule, rates, **keywords):
    recipe = schuss.Recipe(lr=0.5, schedule=schedule, **keywords)
    # Both sides work in float64; torch's schedulers round once more at every step.
    assert [recipe.lr_at(n) for n in range(len(rates))] == pytest.approx(rates, rel=1e-12, abs=1e-15)


def wsd(decay_type):
    theirs = {"num_decay_steps": 9, "decay_type": decay_type, "min_lr_ratio": 0.1}
    ours = {"name": "wsd", "decay_steps": 9, "decay_shape": decay_type, "initial_ratio": 0.1}
    return "warmup_stable_decay", theirs, ours | {"final_ratio": 0.1}


@pytest.mark.parametrize(
    ("name", "arguments", "schedule"),
    [
        ("constant_with_warmup", {}, {"name": "constant"}),
        ("linear", {}, {"name": "linear"}),
        ("cosine", {}, {"name": "cosine"}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}, {"name": "cosine", "final_ratio": 0.1}),
        ("cosine_with_restarts", {"num_cycles": 4}, {"name": "cosine", "cycles": 4}),
        (
            "polynomial",
            {"power": 2.5, "lr_end": 0.1},
            {"name": "polynomial", "exponent": 2.5, "final_ratio": 0.2},
        ),
        ("inverse_sqrt", {"timescale": 7}, {"name": "inverse_sqrt", "timescale_steps": 7}),
        wsd("linear"),
        wsd("cosine"),
        wsd("1-sqrt"),
    ],
)
def test_named_schedules_follow_transformers(name, arguments, schedule):
    draw = random.Random(0)
    for warmup in (0, 1, draw.randrange(2, 20), draw.randrange(2, 20)):
        total = draw.randrange(30, STEPS)
        rates = rates_of(lambda o: get_scheduler(name, o, warmup, total, dict(arguments)), total + 1)  # noqa: B023
        assert_follows(schedule, rates, warmup_steps=warmup, total_steps=total)


def test_shapes_express_a_transformers_cosine_that_rises_again():
    rates = rates_of(lambda o: get_scheduler("cosine", o, 5, 25, {"num_cycles": 2}))
    warmup = {"shape": "linear", "start": 0, "end": 1, "length": 5}
    assert_follows({"sequence": [warmup, {"shape": "cosine", "length": 5, "hold": False}]}, rates)


schedulers = torch.optim.lr_scheduler
HALVING = {"shape": "exponential", "end": 0.5, "length": 8, "stair": 8, "hold": False}
TRIANGLE = {
    "sequence": [{"shape": "linear", "start": 0, "end": 1, "length": 3}, {"shape": "linear", "length": 5}],
    "repeat": 8,
}


@pytest.mark.parametrize(
    ("make_scheduler", "schedule"),
    [
        (lambda o: schedulers.StepLR(o, 8, 0.5), HALVING),
        (
            lambda o: schedulers.MultiStepLR(o, [3, 9], 0.1),
            {"sequence": [1, 0.1, 0.01], "milestones": [3, 9]},
        ),
        (
            lambda o: schedulers.CosineAnnealingWarmRestarts(o, 7, eta_min=0.1),
            {"shape": "cosine", "end": 0.2, "length": 7, "repeat": 7},
        ),
        (
            lambda o: schedulers.CyclicLR(o, 0.1, 0.5, 3, 5, "triangular2", cycle_momentum=False),
            {"sum": [0.2, {"product": [TRIANGLE, HALVING], "scale": 0.8}]},
        ),
    ],
)
def test_shapes_express_torch_schedulers(make_scheduler, schedule):
    assert_follows(schedule, rates_of(make_scheduler))


def test_a_schedule_in_the_callers_tokens_asks_for_their_number():
    schedule = {"name": "linear", "unit": "tokens", "total_tokens": "2e12"}
    recipe = schuss.Recipe(lr=1, schedule=schedule)
    assert recipe.lr_at(250_000, tokens_per_step=4_000_000) == 0.5
    with pytest.raises(ValueError, match="tokens_per_step"):
        recipe.lr_at(1)


def rising_to(end):
    return {"sequence": [{"shape": "linear", "start": 0.5, "end": end, "length": 4000}, 0.75]}


@pytest.mark.parametrize(
    "schedule_to",
    [
        lambda end: {**rising_to(end), "unit": "tokens", "tokens_per_step": 1000},
        lambda end: {**rising_to(end), "unit": "tokens", "tokens_per_step": [[2, 500], 1000]},
        lambda end: {"compose": [rising_to(end), {"shape": "linear", "start": 0, "end": 4000, "length": 4}]},
        lambda end: {
            "shape": "power",
            "start": max(1, end),
            "exponent": -0.8,
            "length": 1,
            "offset": 1,
            "hold": False,
        },
    ],
    ids=["tokens", "growing batches", "compose", "adafactor"],
)
def test_a_schedule_of_a_beta_is_judged_by_its_values_and_not_by_its_positions(schedule_to):
    assert schuss.Recipe(beta2_schedule=schedule_to(0.9)).to_dict()["beta2_schedule"] == schedule_to(0.9)
    with pytest.raises(ValueError, match=r"reaches 1\.[45]"):
        schuss.Recipe(beta2_schedule=schedule_to(1.5))
