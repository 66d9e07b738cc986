"""The modifiers against the packages that have them."""

import pytest
import torch
from timm import optim as timm
from torch.optim.swa_utils import get_ema_multi_avg_fn

import schuss
from pointwise_rules import parameters, set_gradients
from support import assert_near, assert_same_bits, snapshot

ADAMW = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
RISE = {"shape": "linear", "start": 0.85, "end": 0.95, "length": 4}


def step_together(ours, theirs, before_step=lambda step: None, steps=6):
    params, twins = (opt.param_groups[0]["params"] for opt in (ours, theirs))
    for step in range(steps):
        before_step(step)
        for opt, own in ((ours, params), (theirs, twins)):
            set_gradients(own, step)
            opt.step()
    return params, twins


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (schuss.AdamW, timm.AdamWLegacy, ADAMW),
        (schuss.Lion, timm.Lion, {"lr": 0.01, "weight_decay": 0.1}),
        (schuss.SGD, timm.SGDW, {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
    ],
)
def test_caution_is_timms(ours, theirs, options, device):
    options = {**options, "caution": True}
    assert_near(*step_together(ours(parameters(device), **options), theirs(parameters(), **options)))


def test_corrected_decay_is_timms_under_a_schedule(device):
    fall = {"shape": "linear", "start": 1, "end": 0, "length": 8}
    ours = schuss.AdamW(parameters(device), **ADAMW, corrected_weight_decay=True, schedule=fall)
    theirs = timm.AdamWLegacy(parameters(), **ADAMW, corrected_weight_decay=True)
    assert_near(*step_together(ours, theirs, lambda i: theirs.param_groups[0].update(lr=0.01 * (1 - i / 8))))


def test_cautious_decay_is_heavyballs(device):
    import heavyball

    with torch.compiler.set_stance("force_eager"):
        shapes = [(5, 1031), (37,)]
        theirs = heavyball.AdamW(parameters("cpu", shapes), **ADAMW, cautious_weight_decay=True)
        assert_near(
            *step_together(schuss.AdamW(parameters(device, shapes), **ADAMW, cautious_wd=True), theirs)
        )


def test_the_average_is_torchs(device):
    params = parameters(device)
    opt = schuss.AdamW(params, **ADAMW, ema_decay=0.9)
    averages = [p.detach().clone() for p in params]
    for step in range(6):
        set_gradients(params, step)
        opt.step()
        get_ema_multi_avg_fn(0.9)(averages, [p.detach() for p in params], step)
    assert_near([opt.state[p]["ema_params"] for p in params], averages)


def test_schedules_of_the_betas_are_torchs_with_betas_written_into_the_group(device):
    ours = schuss.AdamW(
        parameters(device), **ADAMW, momentum_schedule=RISE, beta2_schedule={**RISE, "end": 0.99}
    )
    theirs = torch.optim.AdamW(parameters(), **ADAMW)

    def write(step):
        done = min(step / 4, 1)
        theirs.param_groups[0]["betas"] = (0.85 + 0.1 * done, 0.85 + 0.14 * done)

    assert_near(*step_together(ours, theirs, write))


@pytest.mark.parametrize(
    ("rule", "key"),
    [("sgd", "momentum"), ("muon", "momentum"), ("normuon", "mu"), ("adafactor", "beta1")],
)
def test_a_momentum_schedule_is_the_option_written_before_each_step(rule, key, device):
    def make(**more):
        return schuss.Optimizer(parameters(device, [(6, 9)]), rule, **more)

    ours, theirs = make(momentum_schedule={**RISE, "start": 0.5, "end": 0.75}), make()
    step_together(ours, theirs, lambda step: theirs.param_groups[0].update({key: 0.5 + min(step, 4) / 16}))
    assert_same_bits(snapshot(ours), snapshot(theirs))
