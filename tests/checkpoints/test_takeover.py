"""A run that another optimizer began goes on here, and one of ours goes on there, or fails."""

import copy

import pytest
import torch
from runs import layer, through_dcp, train, warnings_of_schuss
from torch.optim import lr_scheduler

import schuss
from saving import through_a_file
from support import assert_near, assert_same_bits, parameters_of, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")

LINEAR = {"name": "linear", "total_steps": 10}
SCHEDULERS = {
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, lambda n: 1 - n / 10),
    "cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 10),
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, [0.01, 0.02], total_steps=10),
}


def two_groups(model):
    return [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.02}]


def scheduled_by_torch(model, scheduler="lambda"):
    theirs = torch.optim.AdamW(two_groups(model), lr=0.01)
    return train(theirs, range(4), SCHEDULERS[scheduler](theirs))


def next_rates(opt):
    metrics = train(opt, [9]).metrics()
    return pytest.approx([metrics["lr/0"], metrics["lr/1"]])


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_the_peak_of_a_torch_scheduler_becomes_the_schedules(scheduler):
    model = layer()
    saved = scheduled_by_torch(model, scheduler).state_dict()
    ours = schuss.AdamW(two_groups(model), schedule=LINEAR)

    with warnings_of_schuss() as messages:
        for _ in range(2):
            ours.load_state_dict(saved)
            assert next_rates(ours) == [0.006, 0.012]
        ours.load_state_dict(through_a_file(ours.state_dict()))
        assert next_rates(ours) == [0.005, 0.01]
    assert (messages, ours.param_groups[0]["betas"]) == ([], (0.9, 0.999))


def test_a_torch_scheduler_that_stays_goes_on_from_the_saved_rate():
    model = layer()
    ours = schuss.AdamW(two_groups(model), lr=0.01, schedule=0.5)
    SCHEDULERS["cosine"](ours)
    theirs = scheduled_by_torch(model, "cosine")
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0]["lr"] == theirs.param_groups[0]["lr"] < 0.01


def test_a_rate_that_a_loop_has_scheduled_by_hand_is_not_taken_for_the_peak():
    model = layer()
    theirs = train(torch.optim.AdamW(two_groups(model)), range(4))
    theirs.param_groups[0]["lr"], theirs.param_groups[1]["lr"] = 0.007, 0.014
    ours = schuss.AdamW(two_groups(model), lr=0.01, schedule=LINEAR)
    ours.load_state_dict(theirs.state_dict())
    assert next_rates(ours) == [0.006, 0.012]


@pytest.mark.parametrize(("scheduler", "warned"), [("lambda", 0), ("cosine", 1)])
def test_a_partial_load_of_a_distributed_checkpoint_keeps_position_and_peak(scheduler, warned, tmp_path):
    model = layer()
    ours = schuss.AdamW(two_groups(model), lr=0.01, schedule=LINEAR)
    with warnings_of_schuss() as messages:
        through_dcp(tmp_path, model, scheduled_by_torch(model, scheduler), ours, partial=True)
    assert next_rates(ours) == [0.006, 0.012]
    assert len(messages) == warned


def test_a_run_that_has_been_with_torch_comes_back_at_its_new_position():
    model = layer()
    ours = train(schuss.AdamW(two_groups(model), lr=0.01, schedule=LINEAR), range(2))
    theirs = torch.optim.AdamW(two_groups(model))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    train(theirs, range(2), SCHEDULERS["cosine"](theirs))
    ours.load_state_dict(theirs.state_dict())
    assert next_rates(ours) == [0.006, 0.012]


@pytest.mark.parametrize(
    ("name", "options", "schedule", "lacking"),
    [
        ("SGD", {"momentum": 0.9}, LINEAR, "steps"),
        ("AdamW", {}, {"name": "linear", "unit": "tokens", "total_tokens": 10}, "tokens"),
    ],
)
def test_a_position_that_the_checkpoint_lacks_is_asked_for(name, options, schedule, lacking):
    model = layer()
    saved = train(getattr(torch.optim, name)(model.parameters(), lr=1.0, **options), range(4)).state_dict()
    ours = getattr(schuss, name)(model.parameters(), schedule=schedule, **options)
    with pytest.warns(UserWarning, match=f"does not count {lacking}.*'progress'"):
        ours.load_state_dict(saved)

    saved["param_groups"][0]["progress"] = {"updates": 4, "attempts": 4, "update_tokens": 4}
    with warnings_of_schuss() as messages:
        ours.load_state_dict(saved)
    model.bias.grad = torch.ones(64)
    ours.step(tokens=1)
    assert (ours.metrics()["lr"], messages) == (pytest.approx(0.6), [])


@pytest.mark.parametrize(
    ("name", "options", "kernel"),
    [
        ("AdamW", {}, {}),
        ("AdamW", {"weight_decay": 0}, {"fused": True}),
        ("Adam", {}, {"foreach": True}),
        ("SGD", {"momentum": 0.9}, {}),
        ("Muon", {}, {}),
    ],
)
def test_torch_cannot_train_on_8_bit_codes(name, options, kernel):
    p = layer().weight
    ours = train(getattr(schuss, name)([p], state_dtype="int8", **options, **kernel), range(2))
    theirs, before = getattr(torch.optim, name)([p], **options, **kernel), p.detach().clone()

    for saved in (ours.state_dict(), ours.full_state_dict()):
        theirs.load_state_dict(through_a_file(saved))
        with pytest.raises(TypeError):
            train(theirs, [2])
        assert_same_bits(p, before)

    theirs.load_state_dict(ours.plain_state_dict())
    assert 0 < (train(theirs, [2]).param_groups[0]["params"][0] - before).abs().max() < 0.02


def test_torch_cannot_train_on_8_bit_codes_from_a_distributed_checkpoint(tmp_path):
    model = layer()
    ours = train(schuss.AdamW(model.parameters(), state_dtype="int8"), range(2))
    theirs = through_dcp(tmp_path, model, ours, torch.optim.AdamW(model.parameters()))
    with pytest.raises(TypeError):
        train(theirs, [2])


def test_a_partial_load_cannot_cast_torchs_moments_to_8_bit_codes(tmp_path):
    model = layer()
    theirs = train(torch.optim.AdamW(model.parameters()), range(2))
    with pytest.raises(ValueError, match="exp_avg_scale"):
        through_dcp(
            tmp_path, model, theirs, schuss.AdamW(model.parameters(), state_dtype="int8"), partial=True
        )


@pytest.mark.parametrize("way", ["state_dict", "full_state_dict", "plain_state_dict"])
def test_adafactor_in_torchs_form_goes_on_in_torchs_and_comes_back(way):
    def twins(opt):
        return copy.deepcopy(parameters_of(opt))

    params = [torch.nn.Parameter(torch.randn(shape)) for shape in [(5, 7), (2, 3, 4), (6,)]]
    ours = train(schuss.Adafactor(params, torch_form=True, clip_threshold=1.5, decay_rate=-0.5), range(3))
    theirs = torch.optim.Adafactor(twins(ours))
    theirs.load_state_dict(through_a_file(getattr(ours, way)()))
    assert_near(parameters_of(train(theirs, range(3, 6))), parameters_of(train(ours, range(3, 6))))

    for saved in (theirs.state_dict(), getattr(ours, way)()):
        back = schuss.Adafactor(twins(ours))
        back.load_state_dict(through_a_file(saved))
        torch.testing.assert_close(snapshot(back), snapshot(ours))
