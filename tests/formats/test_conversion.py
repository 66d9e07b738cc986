"""State that was saved in one format, or by another package, goes on in another."""

import copy
import itertools

import pytest
import torch

import schuss
from pointwise_rules import RULES, parameters, run
from support import assert_same_bits, master_of, parameters_of, snapshot

SHAPES = [(5, 1031), (3, 8, 256), (5000,), (37,)]
STATES = ["fp32", "bf16", "int8"]
MASTERS = ["split", "split8", "fp32", "stochastic", "none"]
# Half of the gap between neighbours with 7 and, at the worst, 3 bits of mantissa.
ERRORS = {"fp32": 0, "bf16": 2**-8, "int8": 2**-4}


def twin(opt, make=schuss.AdamW, **options):
    """Another optimizer, over a copy of the weights."""
    return make([torch.nn.Parameter(p.detach().clone()) for p in parameters_of(opt)], **options)


def loaded(source, make=schuss.AdamW, **options):
    target = twin(source, make, **options)
    target.load_state_dict(source.state_dict())
    return target


def assert_near(actual, expected, state_dtype):
    """Compares two states. int8 reaches 15 octaves below a block's largest value."""
    assert actual.keys() == expected.keys()
    for number, state in expected.items():
        assert actual[number].keys() == state.keys()
        for key, value in state.items():
            floor = 2**-15 * float(value.abs().max()) if state_dtype == "int8" else 0
            torch.testing.assert_close(actual[number][key], value, rtol=ERRORS[state_dtype], atol=floor)


@pytest.mark.parametrize(("saved", "wanted"), list(itertools.product(STATES, STATES)))
def test_any_state_format_loads_into_any_other(saved, wanted, device):
    source = run(schuss.AdamW(parameters(device, SHAPES), state_dtype=saved), range(3))
    target = loaded(source, state_dtype=wanted)

    rounding = "fp32" if wanted == saved else wanted
    assert_near(target.plain_state_dict()["state"], source.plain_state_dict()["state"], rounding)
    fresh = run(twin(source, state_dtype=wanted), [0])
    layouts = [{key: (t.dtype, t.shape) for key, t in snapshot(opt).items()} for opt in (target, fresh)]
    assert layouts[0] == layouts[1]


# These store their moments, and so round them, before a second pass uses them.
TWO_PASSES = ("lamb", "stableadamw", "prodigy")


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule.name not in TWO_PASSES], ids=str)
def test_a_rule_takes_the_same_step_from_int8_state_and_from_its_plain_export(rule, device):
    narrow = run(rule.make(parameters(device, SHAPES), state_dtype="int8"), range(3))
    wide = twin(narrow, rule.make)
    wide.load_state_dict(narrow.plain_state_dict())
    torch.testing.assert_close(
        *(parameters_of(step_with_ones(opt)) for opt in (narrow, wide)), rtol=0, atol=0
    )


@pytest.mark.parametrize(("saved", "wanted"), list(itertools.product(MASTERS, MASTERS)))
def test_any_master_loads_into_any_other_as_nearly_as_that_can_hold_it(saved, wanted, device):
    source = run(schuss.AdamW(parameters(device, [(300, 1031)], torch.bfloat16), master=saved), range(2))
    target = loaded(source, master=wanted)
    before, after = (master_of(opt, *parameters_of(opt)).view(torch.int32) for opt in (source, target))

    if wanted in ("stochastic", "none"):
        assert target.state[parameters_of(target)[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}
        return
    # In units of fp32's last place. Only a master that lies midway between two weights has to move at all.
    assert (after - before).abs().max() <= (256 if wanted == "split8" else 1)
    assert (after - before).abs().float().mean() <= (66 if wanted == "split8" else 0.01)
    target.param_groups[0]["lr"] = 0.0
    run(target, [2])
    assert_same_bits(master_of(target, *parameters_of(target)).view(torch.int32), after)


def test_a_running_optimizer_changes_format_by_loading_its_own_state(device):
    opt = run(schuss.AdamW(parameters(device, SHAPES, torch.bfloat16)), range(2))
    expected = loaded(opt, state_dtype="int8", master="split8")
    opt.param_groups[0].update(state_dtype="int8", master="split8")
    opt.load_state_dict(opt.state_dict())
    assert_same_bits(snapshot(run(opt, [2])), snapshot(run(expected, [2])))


def step_with_ones(opt):
    for p in parameters_of(opt):
        p.grad = torch.ones_like(p)
    opt.step()
    return opt


def test_torchs_state_loads_into_int8():
    theirs = step_with_ones(torch.optim.AdamW(parameters(shapes=SHAPES)))
    for p in parameters_of(theirs):
        p.grad = torch.randn_like(p)
    theirs.step()
    ours = loaded(theirs, state_dtype="int8")
    assert ours.state[parameters_of(ours)[0]]["exp_avg"].dtype == torch.uint8
    assert_near(ours.plain_state_dict()["state"], theirs.state_dict()["state"], "int8")


@pytest.mark.parametrize("state_dtype", STATES)
def test_torch_goes_on_from_a_plain_state_dict(state_dtype, device):
    ours = run(schuss.AdamW(parameters(device, SHAPES), state_dtype=state_dtype), range(3))
    before = snapshot(ours)
    theirs = twin(ours, torch.optim.AdamW)
    theirs.load_state_dict(ours.plain_state_dict())
    step_with_ones(theirs)
    assert_same_bits(snapshot(ours), before)
    torch.testing.assert_close(parameters_of(step_with_ones(ours)), parameters_of(theirs))


@pytest.mark.parametrize(("theirs", "ours"), [("AdamW8bit", schuss.AdamW), ("Lion8bit", schuss.Lion)])
def test_a_run_of_bitsandbytes_goes_on_here(theirs, ours):
    bnb = pytest.importorskip("bitsandbytes")
    source = getattr(bnb.optim, theirs)(parameters(shapes=SHAPES), lr=1e-2, weight_decay=0.1)
    for _ in range(3):
        for p in parameters_of(source):
            p.grad = torch.randn_like(p)
        source.step()
    wide, narrow = loaded(source, ours), loaded(source, ours, state_dtype="int8")

    assert_near(narrow.plain_state_dict()["state"], wide.plain_state_dict()["state"], "int8")
    torch.testing.assert_close(parameters_of(step_with_ones(wide)), parameters_of(step_with_ones(source)))


def bitsandbytes_state(**changes):
    entry = {
        "state1": torch.zeros(5, 1031, dtype=torch.uint8),
        "qmap1": torch.ones(256),
        "absmax1": torch.ones(21),
    }
    entry |= {key.replace("1", "2"): value for key, value in entry.items()}
    return lambda state: {key: value for key, value in (entry | changes).items() if value is not None}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: {key: t.float() for key, t in s.items()}, "cast to another type"),
        (lambda s: {**s, "exp_avg_scale": None}, "come with 'exp_avg_scale'"),
        (lambda s: {**s, "exp_avg_scale": s["exp_avg_scale"][:, :2]}, r"'exp_avg_scale'.*shape \(5, 5\)"),
        (bitsandbytes_state(absmax2=torch.ones(7)), "'absmax2' that fits"),
        (bitsandbytes_state(qmap1=None), "lacks a 'qmap1'"),
        (bitsandbytes_state(state2=None), "saved 1 moments"),
    ],
)
@pytest.mark.parametrize("wanted", ["fp32", "int8"])
def test_damaged_8_bit_state_is_refused_before_anything_changes(spoil, message, wanted):
    shapes = [(64, 64), (5, 1031)]
    saved = copy.deepcopy(run(schuss.AdamW(parameters(shapes=shapes), state_dtype="int8"), [0]).state_dict())
    saved["state"][1] = spoil(saved["state"][1])
    opt = run(schuss.AdamW(parameters(shapes=shapes), state_dtype=wanted), [1])
    before = snapshot(opt)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(saved)
    assert_same_bits(snapshot(opt), before)
