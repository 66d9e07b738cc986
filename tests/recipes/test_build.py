"""A built optimizer trains as the same groups and schedules do in torch, and resumes."""

import copy
import logging
import math

import pytest
import torch
from torch import nn
from transformers import get_cosine_schedule_with_warmup

import schuss


def make_net(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 9)).to(dtype)


def set_gradients(net, step):
    generator = torch.Generator().manual_seed(step)
    for parameter in net.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.dtype)


def train(net, optimizer, steps, tokens=False):
    rates = []
    for step in steps:
        set_gradients(net, step)
        optimizer.step(**({"tokens": 100 + 10 * step} if tokens else {}))
        rates.append(optimizer.metrics()["lr"])
    return rates


def assert_close_to_float64(net, reference):
    # A dozen steps, each rounded once to float32, on weights of size up to about 2.
    for ours, theirs in zip(net.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=2e-6)


def test_different_rules_share_one_norm_and_one_schedule():
    net, reference = make_net(), make_net(torch.float64)
    recipe = {
        "lr": 0.01,
        "weight_decay": 0.1,
        "max_grad_norm": 1,
        "schedule": {"name": "cosine"},
        "groups": [{"ndim": 1, "rule": "sgd", "momentum": 0.9, "lr_mult": 5, "wd_mult": 0}],
    }
    optimizer = schuss.build(net, recipe, warmup_steps=3, total_steps=12)
    train(net, optimizer, range(12))

    matrices, vectors = ([p for p in reference.parameters() if p.ndim == n] for n in (2, 1))
    peers = [
        torch.optim.AdamW(matrices, 0.01, weight_decay=0.1),
        torch.optim.SGD(vectors, 0.05, momentum=0.9),
    ]
    schedulers = [get_cosine_schedule_with_warmup(peer, 3, 12) for peer in peers]
    for step in range(12):
        set_gradients(reference, step)
        nn.utils.clip_grad_norm_(reference.parameters(), 1)
        for stepper in peers + schedulers:
            stepper.step()
    assert_close_to_float64(net, reference)
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.05]


def test_schedules_drive_weight_decay_and_the_clip_threshold():
    net, reference = make_net(), make_net(torch.float64)
    schedules = {
        "weight_decay_schedule": {"shape": "linear", "start": 0, "end": 1, "length": 4},
        "clip_schedule": {"sequence": [5, 1], "milestones": [2]},
    }
    options = {"rule": "sgd", "lr": 0.1, "weight_decay": 0.2, "max_grad_norm": 1}
    train(net, schuss.build(net, options | schedules), range(6))

    peer = torch.optim.SGD(reference.parameters(), 0.1)
    for step in range(6):
        set_gradients(reference, step)
        nn.utils.clip_grad_norm_(reference.parameters(), 5 if step < 2 else 1)
        peer.param_groups[0]["weight_decay"] = 0.2 * min(1, step / 4)
        peer.step()
    assert_close_to_float64(net, reference)


def test_a_tied_tensor_is_updated_once_and_what_is_left_out_is_not_touched_or_measured():
    net = make_net()
    net[2].weight = net[0].weight
    net[1].bias.requires_grad_(False)
    before = copy.deepcopy(net)
    optimizer = schuss.build(
        net, rule="sgd", lr=1, max_grad_norm=100, groups={"role": "norm", "exclude": True}
    )
    for parameter in net.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    assert torch.equal(net[0].weight, before[0].weight - 1)
    assert all(map(torch.equal, net[1].parameters(), before[1].parameters()))
    assert optimizer.metrics()["total_grad_norm"] == pytest.approx(math.sqrt(9 * 4 + 9))


@pytest.mark.filterwarnings("ignore:schuss skipped a step")
@pytest.mark.parametrize(("count_skipped", "positions"), [(False, [1, 2]), (True, [1, 3])])
def test_the_definition_says_whether_a_skipped_step_advances_a_schedule(count_skipped, positions):
    net = make_net()
    schedule = {"name": "constant", "warmup_steps": 8, "first_step": 1, "count_skipped": count_skipped}
    optimizer = schuss.build(net, lr=1, schedule=schedule, skip_nonfinite=True)
    rates = train(net, optimizer, [0])
    net[2].bias.grad[0] = math.nan
    optimizer.step()
    assert rates + train(net, optimizer, [1]) == [position / 8 for position in positions]


@pytest.mark.parametrize(
    "lengths",
    [{"warmup_steps": 2, "total_steps": 9}, {"unit": "tokens", "warmup_tokens": 250, "total_tokens": 1200}],
)
def test_a_resumed_run_has_the_same_bits_as_an_unbroken_one(lengths):
    tokens = "unit" in lengths
    groups = [{"ndim": 1, "rule": "sgd", "momentum": 0.9, "tag": "small"}]
    recipe = schuss.Recipe(lr=0.1, max_grad_norm=1, schedule={"name": "cosine", **lengths}, groups=groups)
    net = make_net()
    optimizer = schuss.build(net, recipe)
    train(net, optimizer, range(4), tokens)
    resumed_net = copy.deepcopy(net)
    resumed = schuss.build(resumed_net, recipe)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    rates = train(net, optimizer, range(4, 9), tokens)
    assert train(resumed_net, resumed, range(4, 9), tokens) == rates
    assert len(set(rates)) == 5
    assert all(map(torch.equal, net.parameters(), resumed_net.parameters()))


@pytest.mark.parametrize(
    ("fixed_fields", "lr", "threshold"), [([], 0.5, 1), (["lr", "max_grad_norm"], 2, 0.25)]
)
def test_a_resume_takes_the_position_from_the_checkpoint_and_the_horizon_from_the_recipe(
    fixed_fields, lr, threshold
):
    net = make_net()
    recipe = {"rule": "sgd", "schedule": {"name": "linear"}}
    first = schuss.build(net, recipe, lr=0.5, max_grad_norm=1, total_steps=8)
    train(net, first, range(4))
    second = schuss.build(net, recipe, lr=2, max_grad_norm=0.25, total_steps=16, fixed_fields=fixed_fields)
    second.load_state_dict(first.state_dict())

    before = nn.utils.parameters_to_vector(net.parameters())
    assert train(net, second, [4]) == [lr * 0.75]
    moved = nn.utils.parameters_to_vector(net.parameters()) - before
    assert moved.norm().item() == pytest.approx(lr * 0.75 * threshold, rel=1e-5)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.bfloat16, {}), (torch.bfloat16, {"state_dtype": "bf16"})],
)
def test_the_planned_bytes_of_state_are_what_the_optimizer_holds(dtype, options):
    net = make_net(dtype)
    optimizer = schuss.build(net, options)
    train(net, optimizer, [0])
    held = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    assert schuss.plan(net, options).state_bytes == held


def test_a_plan_shows_the_engine_options_that_a_rules_name_implies():
    net = make_net()
    recipe = {"rule": "adam8bit", "groups": [{"role": "matrix", "rule": "lion"}]}
    planned = [group.options["state_dtype"] for group in schuss.plan(net, recipe).groups]
    assert (
        planned == [group["state_dtype"] for group in schuss.build(net, recipe).param_groups] == ["int8"] * 2
    )


def test_build_reports_its_groups_and_warns_of_idle_patterns(caplog):
    entries = [{"role": "embedding", "weight_decay": 0, "tag": "table"}, {"match": "absent"}]
    with caplog.at_level(logging.INFO, "schuss"), pytest.warns(UserWarning, match="'absent'"):
        optimizer = schuss.build(make_net(), groups=entries, strict=False)
    assert "1 embedding: 0.weight" in caplog.text
    assert optimizer.param_groups[0]["param_names"] == ["0.weight"]
    assert optimizer.param_groups[0]["tags"] == ["table"]
