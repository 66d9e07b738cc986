"""The modifiers' options and state, through groups, recipes, plans and checkpoints in one process."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler

import schuss
from checkpoints.runs import layer, through_dcp, train, warnings_of_schuss
from released import test_format_1 as format_1
from saving import through_a_file
from support import assert_near, assert_same_bits, give_gradients, parameters_of, snapshot

RAMP = {"shape": "linear", "start": 0.5, "end": 0.9, "length": 4}
WITH_STATE = {"ema_decay": 0.75, "hyperball": True}
STATE = {"ema_params", "ema_started", "hyperball_R"}
OPTIONS = {
    **WITH_STATE,
    **dict.fromkeys(("caution", "cautious_wd", "corrected_weight_decay"), True),
    **dict.fromkeys(("momentum_schedule", "beta2_schedule"), RAMP),
}


@pytest.mark.parametrize("key", OPTIONS)
def test_an_option_acts_alike_from_a_class_a_group_and_a_recipe_and_adds_only_its_own_key(key):
    plain = {"lr": 0.1, "weight_decay": 0.5, "schedule": RAMP}
    given = {key: OPTIONS[key]}
    makers = [
        lambda model: schuss.AdamW(model.parameters(), **plain, **given),
        lambda model: schuss.AdamW([{"params": model.parameters(), **given}], **plain),
        lambda model: schuss.build(model, plain | given),
        lambda model: schuss.build(model, {**plain, "groups": [{"ndim": n, **given} for n in (1, 2)]}),
    ]
    first, *others = optimizers = [train(make(layer()), range(3)) for make in makers]
    for opt in others:
        assert_same_bits(snapshot(opt), snapshot(first))
    with pytest.raises(AssertionError):
        assert_same_bits(
            snapshot(train(schuss.AdamW(layer().parameters(), **plain), range(3))), snapshot(first)
        )
    for opt in optimizers:
        keys = opt.state_dict()["param_groups"][0].keys() & {*OPTIONS, "max_lr_snapshot", "hyperball_eps"}
        assert keys == {key, *(["max_lr_snapshot"] if key == "corrected_weight_decay" else [])}


def test_a_plan_counts_the_average_and_the_radii():
    model = layer(torch.bfloat16)
    model.stack = torch.nn.Parameter(torch.randn(3, 4, 5))
    opt = train(schuss.build(model, WITH_STATE), [0])
    plain = train(schuss.build(model), [0])
    held = [sum(t.nbytes for own in o.state.values() for t in own.values()) for o in (opt, plain)]
    assert schuss.plan(model, WITH_STATE).state_bytes - schuss.plan(model).state_bytes == held[0] - held[1]


@pytest.mark.parametrize("number", [float, torch.tensor])
def test_corrected_decay_follows_a_scheduler_from_each_groups_own_rate_also_after_a_resume(number):
    def make(model, *rates):
        groups = [{"params": [p], "lr": number(lr)} for p, lr in zip(model.parameters(), rates, strict=True)]
        opt = schuss.AdamW(groups, weight_decay=0.5, corrected_weight_decay=True)
        return opt, lr_scheduler.LambdaLR(opt, lambda n: (n + 1) / 8)

    model, twin = layer(), layer()
    opt, scheduler = make(model, 0.25, 0.5)
    theirs = torch.optim.AdamW([{"params": [p]} for p in twin.parameters()])
    for step in range(4):
        if step == 2:
            saved = through_a_file([opt.state_dict(), scheduler.state_dict()])
            opt, scheduler = make(model, 1.0, 1.0)
            with warnings_of_schuss() as messages:
                opt.load_state_dict(saved[0])
            assert "max_lr_snapshot" not in messages[0]
            scheduler.load_state_dict(saved[1])
        for group, peak in zip(theirs.param_groups, (0.25, 0.5), strict=True):
            group.update(lr=peak * (step + 1) / 8, weight_decay=0.5 * (step + 1) / 8)
        train(opt, [step], scheduler)
        train(theirs, [step])
    assert [group["max_lr_snapshot"] for group in opt.param_groups] == [0.25, 0.5]
    assert_near(model.parameters(), twin.parameters())


def test_the_peak_is_positive_and_is_found_when_the_option_is_switched_on_later():
    for options in ({"lr": 0.0}, {"lr": torch.tensor(0.0)}, {"max_lr_snapshot": 0}):
        with pytest.raises(ValueError, match="'max_lr_snapshot'"):
            schuss.AdamW(layer().parameters(), corrected_weight_decay=True, **options)
    opt = schuss.AdamW(layer().parameters(), lr=0.5)
    scheduler = lr_scheduler.ExponentialLR(opt, 0.5)
    train(opt, range(2), scheduler).param_groups[0]["corrected_weight_decay"] = True
    assert train(opt, [2]).param_groups[0]["max_lr_snapshot"] == 0.5


def test_which_value_wins():
    model = layer()
    old = {"lr": 0.5, "ema_decay": 0.5, "caution": True, "corrected_weight_decay": True}
    saved = train(schuss.Lamb(model.parameters(), **old, momentum_schedule=0.5), [0]).state_dict()
    new = {"lr": 0.25, "ema_decay": 0.9, "corrected_weight_decay": True, "momentum_schedule": RAMP}
    for fixed, peak, decay in ([], 0.5, 0.5), (["lr", "ema_decay"], 0.25, 0.9):
        opt = schuss.Lamb(model.parameters(), **new, fixed_fields=fixed)
        live = opt.param_groups[0]["momentum_schedule"]
        with warnings_of_schuss() as messages:
            opt.load_state_dict(saved)
        (group,) = opt.param_groups
        assert (group["max_lr_snapshot"], group["ema_decay"]) == (peak, decay)
        assert (group["caution"], group["momentum_schedule"]) == (True, live)
        assert ["ema_decay=0.5 in place of 0.9" in message for message in messages] == [True] * (not fixed)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("shape", [(4, 5), (3, 4, 5)], ids=str)
def test_hyperball_refuses_a_matrix_of_zeros_before_anything_changes(shape, in_backward, device):
    model = layer().to(device)
    model.zeros = torch.nn.Parameter(torch.randn(shape, device=device))
    model.frozen = torch.nn.Parameter(torch.zeros(shape, device=device), requires_grad=False)
    model.zeros.data.view(-1, 4, 5)[-1] = model.bias.data[:] = 0
    opt = schuss.AdamW(model.named_parameters(), hyperball=True, in_backward=in_backward)
    before = snapshot(opt)

    def step():
        sum(p.sum() for p in model.parameters()).backward()
        opt.step()

    with pytest.raises(ValueError, match=r'parameter "zeros" (is|holds) a matrix of zeros.*hyperball'):
        step()
    assert_same_bits(snapshot(opt), before)
    torch.nn.init.normal_(model.zeros)
    step()
    assert opt.state[model.zeros]["hyperball_R"].all()


def assert_starts_afresh(opt):
    """The next step takes the radius, and starts the average, from the weights as they are."""
    starts = {p: opt.master_weight(p) for p in parameters_of(opt)}
    for p, start in starts.items():
        assert_same_bits(opt.averaged_weight(p), start)
    train(opt, [9])
    for p, start in starts.items():
        torch.testing.assert_close(opt.averaged_weight(p), start.lerp(opt.master_weight(p), 0.25))
        if p.ndim == 2:
            torch.testing.assert_close(opt.state[p]["hyperball_R"], start.norm())


def bitsandbytes(params):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(params)


@pytest.mark.parametrize("own_steps", [0, 2, 3])
@pytest.mark.parametrize(
    ("saver", "way"),
    [
        *((saver, way) for saver in (schuss.AdamW, torch.optim.AdamW) for way in ("file", "dcp")),
        (schuss.AdamW, "folder"),
        (bitsandbytes, "file"),
    ],
)
def test_a_checkpoint_without_their_state_starts_it_afresh(saver, way, own_steps, tmp_path):
    model = layer()
    opt = train(schuss.AdamW(model.parameters(), **WITH_STATE), range(own_steps))
    model.weight.data *= 2
    old = train(saver(model.parameters()), range(2))
    if way == "file":
        opt.load_state_dict(copy.deepcopy(old.state_dict()))
    elif way == "dcp":
        through_dcp(tmp_path, model, old, opt, partial=True)
    else:
        schuss.save_checkpoint(tmp_path, model, old)
        schuss.load_checkpoint(tmp_path, model, opt)
    assert opt.state[model.weight]["step"] == 2
    assert_starts_afresh(opt)


@pytest.mark.parametrize("way", ["file", "folder"])
def test_so_does_a_checkpoint_of_the_release(way):
    name = "split" if way == "file" else "everything"
    model, opt = format_1.make(format_1.RECIPES[name] | WITH_STATE, torch.bfloat16)
    if way == "file":
        opt.load_state_dict(torch.load(format_1.FILES / "split.pt")["optimizer"])
    else:
        schuss.load_checkpoint(format_1.FILES / "folder", model, opt)
    assert opt.state[model[1].weight]["step"] == 5
    assert_starts_afresh(opt)


def test_a_checkpoint_with_their_state_loads_into_torch_and_into_ours_without_the_options():
    model = layer()
    saver = train(schuss.AdamW(model.parameters(), **WITH_STATE), range(2))
    twins = [copy.deepcopy(model) for _ in range(3)]
    theirs = torch.optim.AdamW(twins[0].parameters())
    without = schuss.AdamW(twins[1].parameters(), fixed_fields=list(WITH_STATE))
    resumed = schuss.AdamW(twins[2].parameters())
    for opt in (theirs, without, resumed):
        opt.load_state_dict(through_a_file(saver.state_dict()))
        train(opt, [2])
    assert_near(twins[1].parameters(), twins[0].parameters())
    assert STATE.isdisjoint(without.state[twins[1].weight])
    assert_same_bits(snapshot(resumed), snapshot(train(saver, [2])))


@pytest.mark.parametrize("key", OPTIONS)
def test_flat_copies_take_only_what_needs_neither_whole_tensors_nor_whole_steps(key):
    opt = schuss.AdamW(layer().parameters(), **{key: OPTIONS[key]})
    opt.param_groups[0]["params"] = flat = [torch.randn(100)]  # as DeepSpeed's ZeRO does
    give_gradients(flat)
    if key in ("cautious_wd", "corrected_weight_decay"):
        assert train(opt, [0]).state[flat[0]]["step"] == 1
        return
    with pytest.raises(ValueError, match=f"'{key}' cannot work on the flat pieces"):
        opt.step()
    if key == "ema_decay":
        opt.param_groups[0]["params"] = [torch.randn(10, 10)]
        with pytest.raises(ValueError, match="'ema_decay' needs the model's own parameters"):
            opt.step()
