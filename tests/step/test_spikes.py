"""`skip_sigma`, beside OLMo-core's skip-step optimizers."""

import copy

import pytest
import torch

import schuss
from pointwise_rules import parameters, set_gradients
from support import assert_same_bits, parameters_of, snapshot
from upstream import import_upstream

pytestmark = pytest.mark.filterwarnings("ignore:schuss skipped")

SHAPES = [(7, 33), (5,)]
NAMES = {"skip_step_adamw": "SkipStepAdamW", "skip_step_lion": "SkipStepLion"}
every_name = pytest.mark.parametrize("name", NAMES)

# By step. The first of each kind comes before any judgement, and one of each is a drop.
GRADIENT_SPIKES = {3: 1.5, 63: 4.0, 70: 0.01, 85: 9.0}
LOSS_SPIKES = {2: 0.2, 66: 5.0, 75: -2.0, 92: 20.0}


@pytest.fixture
def olmo_core():
    return import_upstream("olmo_core.optim")


def train(opt, steps, with_loss=True):
    """Returns the steps that were skipped."""
    skipped = []
    for step in steps:
        params = parameters_of(opt)
        set_gradients(params, step, GRADIENT_SPIKES.get(step, 1))
        loss = 3 + step % 5 / 50 + LOSS_SPIKES.get(step, 0) if with_loss else None
        if isinstance(opt, schuss.Optimizer):
            opt.step(loss=loss)
            was_skipped = opt.metrics()["skipped"]
        else:
            opt.latest_loss = torch.tensor(loss or 0.0)
            opt.latest_grad_norm = torch.nn.utils.get_total_norm([p.grad for p in params])
            opt.step()
            was_skipped = opt.step_skipped
        skipped += [step] if was_skipped else []
    return skipped


def assert_close(ours, theirs):
    for p, q in zip(parameters_of(ours), parameters_of(theirs), strict=True):
        torch.testing.assert_close(p.cpu(), q, rtol=1e-5, atol=1e-5)


@every_name
@pytest.mark.parametrize(("with_loss", "spikes"), [(True, [63, 66, 85, 92]), (False, [63, 85])])
def test_the_defaults_skip_the_steps_that_olmo_core_skips(olmo_core, name, with_loss, spikes, device):
    theirs = getattr(olmo_core, NAMES[name])(parameters(shapes=SHAPES))
    ours = schuss.Optimizer(parameters(device, SHAPES), name)

    assert train(ours, range(100), with_loss) == train(theirs, range(100), with_loss) == spikes
    assert_close(ours, theirs)


@pytest.mark.parametrize("window", [6, 9, 20])
def test_a_rolling_window_skips_the_steps_that_olmo_core_skips(olmo_core, window, device):
    theirs = olmo_core.SkipStepAdamW(
        parameters(shapes=SHAPES), rolling_interval_length=window, sigma_factor=2
    )
    ours = schuss.AdamW(parameters(device, SHAPES), skip_window=window, skip_sigma=2)

    skipped = train(theirs, range(100))

    assert len(skipped) > 4
    assert train(ours, range(100)) == skipped
    assert_close(ours, theirs)


@every_name
def test_a_run_goes_on_from_olmo_cores_state_dict(olmo_core, name, device):
    theirs = getattr(olmo_core, NAMES[name])(parameters(shapes=SHAPES), lr=0.01, weight_decay=0.1)
    assert train(theirs, range(40, 60)) == []
    params = [torch.nn.Parameter(p.detach().to(device, copy=True)) for p in parameters_of(theirs)]
    ours = schuss.Optimizer(params, name)

    ours.load_state_dict(theirs.state_dict())

    assert train(ours, range(10, 30)) == train(theirs, range(10, 30))
    assert_close(ours, theirs)
    assert ours.param_groups[0]["skip_sigma"] == 6


@pytest.mark.parametrize(("saved_at", "window"), [(62, 128), (65, 128), (84, 10)])
def test_a_spike_right_after_a_resume_is_still_skipped(saved_at, window, device):
    opt = schuss.AdamW(parameters(device, SHAPES), skip_sigma=6, skip_window=window)
    train(opt, range(saved_at))
    resumed = schuss.AdamW(copy.deepcopy(parameters_of(opt)), skip_sigma=6, skip_window=window)

    resumed.load_state_dict(opt.state_dict())

    skipped = train(resumed, range(saved_at, 100))
    assert skipped[0] == saved_at + 1
    assert skipped == train(opt, range(saved_at, 100))
    assert_same_bits(snapshot(resumed), snapshot(opt))


@pytest.mark.parametrize("culprit", ["loss", "gradient"])
def test_a_nan_costs_one_step_and_does_not_blind_the_judgement(culprit, device):
    params = parameters(device, SHAPES)
    opt = schuss.AdamW(params, skip_sigma=6)
    train(opt, range(30))
    set_gradients(params, 0, torch.nan if culprit == "gradient" else 1)

    opt.step(loss=torch.tensor(torch.nan if culprit == "loss" else 3.0, device=device))

    assert opt.metrics()["skipped"] == 1
    assert train(opt, range(30, 100)) == [63, 66, 85, 92]


def test_a_lasting_rise_is_accepted_in_the_end(device):
    params = parameters(device, SHAPES)
    opt = schuss.AdamW(params, skip_sigma=6, skip_window=64)
    skipped = []
    for step in range(80):
        set_gradients(params, step, 1 if step < 64 else 10)
        opt.step()
        skipped += [step] if opt.metrics()["skipped"] else []

    assert skipped == [64, 65]


def test_a_loss_without_skip_sigma_is_refused():
    params = parameters(shapes=SHAPES)
    set_gradients(params, 0)

    with pytest.raises(ValueError, match="only 'skip_sigma' uses"):
        schuss.AdamW(params).step(loss=1.0)
