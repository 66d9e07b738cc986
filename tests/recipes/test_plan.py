"""One mechanism sorts parameters into groups."""

import fnmatch
import json
import random
import re

import pytest
import torch
from torch import nn

import schuss

E, H = "embedding.weight", "head.weight"
NW, NB, FW, FB = "blk.ln.weight", "blk.ln.bias", "blk.fc.weight", "blk.fc.bias"


@pytest.fixture
def net():
    block = nn.ModuleDict({"ln": nn.LayerNorm(4), "fc": nn.Linear(4, 4)})
    return nn.ModuleDict({"embedding": nn.Embedding(9, 4), "blk": block, "head": nn.Linear(4, 9, bias=False)})


def planned(net, *entries, **keywords):
    return schuss.plan(net, schuss.Recipe(groups=entries), **keywords)


def options_by_name(plan):
    return {name: group.options for group in plan.groups for name in group.names}


@pytest.mark.parametrize(
    ("selectors", "names"),
    [
        ({}, [E, NW, NB, FW, FB, H]),
        ({"match": ["*.bias", "*.ln.*"]}, [NW, NB, FB]),
        ({"role": ["norm", "bias", "embedding"]}, [E, NW, NB, FB]),
        ({"module": "Linear", "ndim": 2}, [FW, H]),
        ({"module": "*Norm"}, [NW, NB]),
        ({"ndim": 2, "max_side": 8}, [FW]),
        ({"not": {"ndim": [0, 1]}}, [E, FW, H]),
        ({"any": [{"match": "head*"}, {"ndim": 1}], "not": [{"role": "bias"}, {"match": "absent"}]}, [NW, H]),
    ],
)
def test_selectors_pick_parameters(net, selectors, names):
    assert [g.names for g in planned(net, selectors).groups if g.entries == [0]] == [names]


def test_globs_agree_with_python():
    draw = random.Random(0)
    names = sorted({"".join(draw.choices("ab.B1", k=draw.randint(1, 5))) for _ in range(200)})
    pairs = [(name, torch.zeros(1, requires_grad=True)) for name in names]
    for _ in range(200):
        pattern = "".join(draw.choices([*"ab.1**?", "[ab]", "[!a]", "[0-9]", "[.]"], k=draw.randint(1, 5)))
        groups = planned(pairs, {"match": pattern, "require": "none"}).groups
        selected = [name for group in groups if group.entries for name in group.names]
        assert selected == [name for name in names if fnmatch.fnmatchcase(name, pattern)], pattern


def test_later_values_replace_while_multipliers_multiply_and_tags_add_up(net):
    plan = planned(
        net,
        {"match": "blk.*", "lr_mult": 2, "lr": 9, "tag": "block", "max_grad_norm": None},
        {"ndim": 1, "lr_mult": 4, "wd_mult": 0.5, "tag": ["small", "block"]},
        {"tagged": "small", "lr": 0.25},
        lr=1,
        weight_decay=0.5,
        max_grad_norm=1,
    )
    keys = ("lr", "weight_decay", "max_grad_norm", "tags")
    assert [(group.names, *map(group.options.get, keys)) for group in plan.groups] == [
        ([E, H], 1, 0.5, 1, None),
        ([NW, NB, FB], 2, 0.25, None, ["block", "small"]),
        ([FW], 18, 0.5, None, ["block"]),
    ]


def test_a_change_of_rule_keeps_only_what_all_rules_share(net):
    shared = {"lr": 0.5, "weight_decay": 0.2, "max_grad_norm": 3}
    options = options_by_name(planned(net, {"ndim": 1, "rule": "adam"}, betas=[0.5, 0.6], **shared))
    assert options[FW]["betas"] == [0.5, 0.6]
    assert options[FB].items() >= (shared | {"rule": "adam", "betas": [0.9, 0.999]}).items()


def test_an_option_that_a_groups_rule_lacks_is_an_error(net):
    with pytest.raises(ValueError, match=r"'head.weight', selected by groups\[0\], groups\[1\]: .*eps"):
        planned(net, {"match": "head.*", "rule": "sgd"}, {"ndim": 2, "eps": 1e-6})


def test_every_parameter_is_in_one_group_or_left_out_with_a_reason(net):
    net.head.weight = net.embedding.weight
    net.blk.ln.bias.requires_grad_(False)
    plan = planned(net, {"match": "blk.*", "exclude": True}, {"match": FW, "exclude": False})
    assert [group.names for group in plan.groups] == [[E], [FW]]
    excluded = "excluded by groups[0]"
    assert plan.left_out == {NW: excluded, NB: "frozen", FB: excluded, H: f"tied to {E}"}
    assert json.loads(json.dumps(plan.to_dict()))["left_out"] == plan.left_out
    assert f"Left out, frozen: {NB}" in str(plan)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"match": "embeding.*"}, "Did you mean 'embedding.*', which fits 'embedding.weight'?"),
        ({"match": ["*.bias", "fc.weight"]}, "Did you mean '*fc.weight'"),
        ({"match": "*.LN.*"}, "Did you mean '*.ln.*'"),
        ({"match": "transformer.*"}, "The names include 'embedding.weight'"),
        ({"match": "head.*"}, "tied to 'embedding.weight'"),
        ({"match": "*.bias", "ndim": 2}, "other selectors"),
        ({"match": ["x", "y"], "require": "any"}, "matches no parameter"),
        ({"module": "LayerNrom"}, "Did you mean 'LayerNorm'?"),
    ],
)
def test_a_pattern_that_matches_nothing_is_an_error_unless_not_strict(net, entry, words):
    net.head.weight = net.embedding.weight
    with pytest.raises(ValueError, match=re.escape(words)):
        planned(net, entry)
    (warning,) = planned(net, entry, strict=False).warnings
    assert words in warning
    assert planned(net, entry | {"require": "none"}).warnings == []


def test_a_pattern_that_matches_only_frozen_parameters_is_a_warning(net):
    net.head.requires_grad_(False)
    assert planned(net, {"match": "head.*"}).warnings == [
        "The pattern 'head.*' in 'groups[0]' matches only frozen parameters."
    ]
    assert planned(net, {"match": ["head.*", "absent", "blk.*"], "require": "any"}).warnings == []


def test_an_entry_can_refuse_parameters(net):
    with pytest.raises(ValueError, match=re.escape(f"'{NB}', '{FB}', selected by groups[0]: No biases.")):
        planned(net, {"role": "bias", "error": "No biases."})


def test_predicates_replace_selectors_as_in_megatron(net):
    entries = [
        {"any": [{"match": "*.bias"}, {"ndim": 1}], "tag": "no_decay", "wd_mult": 0},
        {"tag": "scaled", "lr_mult": 0.5},
    ]
    predicates = {"scaled": lambda name, p: p is net.head.weight}
    assert [g.names for g in planned(net, *entries, predicates=predicates).groups] == [
        [E, FW],
        [NW, NB, FB],
        [H],
    ]
    predicates["no_decay"] = lambda name, p: name == E
    assert [g.names for g in planned(net, *entries, predicates=predicates).groups] == [
        [E],
        [NW, NB, FW, FB],
        [H],
    ]
    with pytest.raises(ValueError, match="Did you mean 'scaled'"):
        planned(net, *entries, predicates={"scale": max})


def test_experts_of_pipeline_chunks_get_groups_of_their_own():
    chunks = [nn.Linear(2, 2), nn.Linear(2, 2)]
    for parameter in chunks[0].parameters():
        parameter.allreduce, parameter.group_name = False, "ep_size_8"
    plan = planned(chunks, {"ndim": 1, "wd_mult": 0}, moe_groups=True, weight_decay=0.1)
    assert [(g.names, g.options["weight_decay"], g.options.get("name")) for g in plan.groups] == [
        (["1.weight"], 0.1, None),
        (["1.bias"], 0, None),
        (["0.weight"], 0.1, "ep_size_8"),
        (["0.bias"], 0, "ep_size_8"),
    ]


def test_a_group_shows_its_scheduled_values(net):
    ramp = {"shape": "linear", "start": 0, "end": 1, "length": 20}
    entry = {"ndim": 1, "lr_mult": 2, "weight_decay_schedule": ramp}
    plain, vectors = planned(
        net, entry, lr=1, weight_decay=0.5, schedule={"name": "linear"}, total_steps=10
    ).groups
    assert [vectors.value_at(key, 5) for key in ("lr", "weight_decay", "max_grad_norm")] == [1, 0.125, None]
    assert (plain.horizon, vectors.horizon) == (10, 20)


def test_what_cannot_be_planned_is_refused_with_the_fix(net):
    with pytest.raises(TypeError, match="Pass the model itself"):
        schuss.plan(net.parameters())
    with pytest.raises(ValueError, match="Pass the model itself"):
        planned(net.named_parameters(), {"role": "norm"})
    with pytest.raises(ValueError, match="Run the model once"):
        schuss.plan(nn.LazyLinear(2))
    with pytest.raises(ValueError, match="'weight' is complex64"):
        schuss.plan(nn.Linear(2, 2, dtype=torch.complex64))
    with pytest.raises(ValueError, match="excludes every parameter"):
        planned(net, {"exclude": True})
    with pytest.raises(ValueError, match="no trainable parameter"):
        schuss.plan(net.requires_grad_(False))


def test_the_named_parameters_of_a_wrapped_model_have_their_bare_names(net):
    wrapped = nn.ModuleDict({"module": nn.ModuleDict({"_orig_mod": net})})
    assert planned(wrapped.named_parameters(), {"match": "head.*"}).groups[1].names == [H]


def test_each_tensor_is_told_why_it_has_its_role_and_its_rule(net):
    net.experts = nn.ModuleList([nn.Linear(4, 4, bias=False)])
    net.positions = nn.Parameter(torch.zeros(1, 9, 4))
    net.gate = nn.Parameter(torch.zeros(4))
    plan = planned(net, {"match": NW, "rule": "sgd"}, rule="muon")
    reasons = {
        name: why for group in plan.groups for name, why in zip(group.names, group.reasons, strict=True)
    }
    expected = {
        E: "role is embedding, .* class Embedding.* rule is adamw, .* fallback, and muon is only for",
        NW: r"role is norm, .* class LayerNorm.* rule is sgd, .* groups\[0\]",
        NB: "role is bias, because its name ends in 'bias'",
        FW: "role is matrix, .* rule is muon, .* matrices of hidden layers",
        H: "role is lm_head, because its module is named 'head'",
        "experts.0.weight": "role is expert, because its name has the part 'experts'.* rule is muon",
        "positions": "role is matrix, .* rule is adamw, .* this shape",
        "gate": "role is vector, because it has fewer than two dimensions",
    }
    for name, pattern in expected.items():
        assert re.search(pattern, reasons[name]), name
    assert planned(net).groups[0].reasons[0].endswith("The rule is adamw, because that is the recipe's rule.")
