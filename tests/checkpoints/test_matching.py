"""Saved state finds its parameter by name, or by its source's own order, or not at all."""

import copy
import random

import pytest
import torch

import schuss
from support import assert_same_bits, snapshot


def model_of(names="abc"):
    """Parameters of one shape, so that no mix-up would show in a shape."""
    return torch.nn.ParameterDict([(name, torch.nn.Parameter(torch.ones(2))) for name in names])


def saved_by_torch(params, **options):
    """A state dict in which the n-th parameter has a first moment of n."""
    opt = torch.optim.AdamW(params, betas=(0.5, 0.9), **options)
    for number, p in enumerate((p for group in opt.param_groups for p in group["params"]), start=1):
        p.grad = torch.full_like(p, 2.0 * number) if p.requires_grad else None
    opt.step()
    return opt.state_dict()


def moments(opt, model):
    return {name: opt.state[p]["exp_avg"][0].item() for name, p in model.items() if p in opt.state}


def grouped(model, *groups):
    return [{"params": [(name, model[name]) for name in names]} for names in groups]


@pytest.mark.parametrize("seed", range(8))
def test_state_follows_its_name_through_any_regrouping(seed, device):
    rng = random.Random(seed)

    def shuffled():
        names, cut = rng.sample("abcdef", 6), rng.randrange(1, 7)
        return [part for part in (names[:cut], names[cut:]) if part]

    before, model = shuffled(), model_of("abcdef").to(device)
    opt = schuss.AdamW(grouped(model, *shuffled()))
    opt.load_state_dict(saved_by_torch(grouped(model_of("abcdef"), *before)))
    order = [name for names in before for name in names]
    assert moments(opt, model) == {name: 1 + order.index(name) for name in "abcdef"}


def test_reordered_groups_take_their_own_options_and_the_clock():
    def optimizer(*groups):
        schedule = {"name": "linear", "total_steps": 4}
        return schuss.AdamW(grouped(model_of(), *groups), schedule=schedule)

    saver, loader = optimizer("ab", "c"), optimizer("c", "ba")
    saver.param_groups[1]["lr"] = 0.5
    saver.step()
    loader.load_state_dict(saver.state_dict())
    for opt in (saver, loader):
        opt.step()
    assert loader.metrics()["lr/0"] == saver.metrics()["lr/1"] < 0.5


@pytest.mark.parametrize("names", ["none", "param_names", "keys"])
def test_olmos_one_group_loads_into_two_with_the_right_moments(names):
    saved = saved_by_torch(model_of().parameters(), lr=0.25, weight_decay=0.1)
    wrapped = [f"_fsdp_wrapped_module.{name}" for name in "abc"]
    if names == "param_names":
        saved["param_groups"][0]["param_names"] = wrapped
    if names == "keys":
        saved["param_groups"][0]["params"] = wrapped
        saved["state"] = dict(zip(wrapped, saved["state"].values(), strict=True))
    given, model = copy.deepcopy(saved), model_of()
    opt = schuss.build(model, {"weight_decay": 0.1, "groups": [{"match": "b", "weight_decay": 0}]})

    opt.load_state_dict(saved)

    assert moments(opt, model) == {"a": 1, "b": 2, "c": 3}
    assert [(g["lr"], g["weight_decay"]) for g in opt.param_groups] == [(0.25, 0.1), (0.25, 0)]
    assert (saved["param_groups"], list(saved["state"])) == (given["param_groups"], list(given["state"]))


@pytest.mark.parametrize(("listed", "expected"), [("abc", {"b": 2, "c": 3}), ("bc", {"b": 1, "c": 2})])
def test_a_nameless_group_may_list_frozen_parameters_or_not(listed, expected):
    source, model = model_of(), model_of()
    for each in (source, model):
        each["a"].requires_grad_(False)
    opt = schuss.build(model, {"groups": [{"match": "b", "weight_decay": 0}]})
    opt.load_state_dict(saved_by_torch([source[name] for name in listed]))
    assert moments(opt, model) == expected


def test_names_match_through_ddp_and_compile():
    source, model = model_of(), model_of()
    opt = schuss.AdamW(grouped(model, "cab"))
    opt.load_state_dict(saved_by_torch([(f"_orig_mod.module.{name}", p) for name, p in source.items()]))
    assert moments(opt, model) == {"a": 1, "b": 2, "c": 3}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saved_by_torch(model_of().parameters()), "1 groups, but the optimizer has 2.*param_names"),
        (lambda: saved_by_torch(model_of("abx").items()), 'has no parameter "c"'),
        (lambda: saved_by_torch(model_of("abcd").items()), 'state for "d", which the optimizer lacks'),
        (lambda: saved_by_torch(zip("abb", model_of().values(), strict=True)), 'two .* named "b"'),
        (lambda: saved_by_torch(model_of().items()) | {"format_version": 3}, "format version 3"),
    ],
)
def test_what_cannot_be_matched_is_refused_and_changes_nothing(make, message):
    opt = schuss.AdamW(grouped(model_of(), "ac", "b"))
    opt.load_state_dict(saved_by_torch(model_of().items()))
    before = snapshot(opt)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(make())
    assert_same_bits(snapshot(opt), before)


def test_the_version_stands_where_a_distributed_checkpoint_keeps_it():
    opt = schuss.AdamW(model_of().parameters(), loss_scale="dynamic")
    saved = opt.state_dict()
    assert saved.pop("format_version") == saved["param_groups"][0]["format_version"] == 2
    saved["param_groups"][0]["format_version"] = 3
    with pytest.raises(ValueError, match="format version 3"):
        opt.load_state_dict(saved)
