"""A recipe is checked when it is made, and keywords override it."""

import copy
import pickle
import re

import numpy as np
import pytest

import schuss
from schuss import Recipe

COSINE = {"name": "cosine", "warmup_steps": 10, "total_steps": 100}


def test_a_recipe_as_people_type_it_equals_the_clean_one():
    typed = {
        "rule": "AdamW",
        "lr": "3e-4",
        "betas": ("0.9", 0.95),
        "schedule": {"name": "Cosine", "warmup_steps": "10", "total_steps": 1e2, "final_ratio": None},
        "groups": [{"role": ["Norm"], "ndim": "1", "weight_decay": "0", "lr_mult": "5e-1"}],
    }
    assert Recipe(typed).to_dict() == {
        "rule": "adamw",
        "lr": 3e-4,
        "betas": [0.9, 0.95],
        "schedule": COSINE,
        "groups": [{"role": ["norm"], "ndim": 1, "weight_decay": 0, "lr_mult": 0.5}],
    }


def test_a_recipe_survives_copying_and_does_not_share_its_data():
    recipe = Recipe(schedule=COSINE, moe_groups=True, groups=[{"not": {"ndim": 2}, "max_grad_norm": None}])
    recipe.to_dict()["schedule"]["total_steps"] = 1
    assert recipe.to_dict()["schedule"] == COSINE
    assert Recipe(recipe.to_dict()) == copy.deepcopy(recipe) == pickle.loads(pickle.dumps(recipe)) == recipe


def test_total_steps_replaces_the_horizon_but_not_that_of_an_entry():
    entries = [{"tag": "own", "schedule": COSINE}, {"tag": "open", "schedule": {"name": "linear"}}]
    data = Recipe({"schedule": {"max": [COSINE, 0.1]}, "groups": entries}, total_steps=500).to_dict()
    assert data["schedule"]["max"][0]["total_steps"] == 500
    assert [entry["schedule"]["total_steps"] for entry in data["groups"]] == [100, 500]


def test_keywords_in_steps_apply_to_a_schedule_in_tokens():
    schedule = {"name": "linear", "unit": "tokens", "tokens_per_step": 1000, "total_tokens": 1e9}
    recipe = Recipe({"lr": 1, "schedule": schedule}, warmup_steps=4, total_steps=12)
    assert [recipe.lr_at(n) for n in (1, 4, 8, 12)] == [0.25, 1, 0.5, 0]


def test_warmup_steps_without_a_schedule_warms_up_to_a_constant_rate():
    recipe = Recipe(lr=1, warmup_steps=4)
    assert [recipe.lr_at(n) for n in (1, 400)] == [0.25, 1]


def test_total_steps_reaches_a_users_rule_that_has_such_an_option():
    @schuss.rule
    def annealed(g, p, s, t, *, total_steps=10):
        return g * (1 - t / total_steps)

    data = Recipe({"rule": "annealed", "schedule": {"name": "linear"}}, total_steps=500).to_dict()
    assert data["total_steps"] == data["schedule"]["total_steps"] == 500


def test_a_users_option_cannot_be_one_of_the_labels_that_a_plan_writes():
    def labelled(g, p, s, t, *, moe=False):
        return g

    with pytest.raises(ValueError, match="the option 'moe' has a name that groups or recipes use"):
        schuss.rule(labelled)


def test_a_flag_may_come_from_numpy():
    data = Recipe(maximize=np.True_, amsgrad=np.int64(0)).to_dict()
    assert (data["maximize"], data["amsgrad"]) == (True, False)


def test_a_rule_keyword_keeps_only_what_all_rules_share():
    recipe = Recipe({"rule": "adam", "lr": 0.1, "eps": 1e-6, "max_grad_norm": 1}, rule="SGD", momentum=0.9)
    assert recipe.to_dict() == {"rule": "sgd", "lr": 0.1, "max_grad_norm": 1, "momentum": 0.9}


def test_a_groups_keyword_adds_entries():
    recipe = Recipe({"groups": [{"tag": "a"}]}, groups=[{"tag": "b"}])
    assert recipe.to_dict()["groups"] == [{"tag": "a"}, {"tag": "b"}]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"wieght_decay": 0.1}, "Did you mean 'weight_decay'?"),
        ({"rule": "adamww"}, "Did you mean 'adamw'?"),
        ({"lr": -1}, "'lr'"),
        ({"total_steps": 10}, "Move it into 'schedule'"),
        ({"schedule": {"name": "cosine"}}, "total_steps="),
        ({"groups": ["*.bias"]}, "'groups[0]' must be a dictionary"),
        ({"groups": [{}, {"mach": "*"}]}, "'groups[1]' has the unknown key 'mach'. Did you mean 'match'?"),
        ({"groups": [{"role": ["norm", "embeding"]}]}, "'groups[0].role[1]'"),
        ({"groups": [{"match": []}]}, "'groups[0].match' is empty"),
        ({"groups": [{"match": None}]}, "'groups[0].match' is empty"),
        ({"groups": [{"not": {}}]}, "'groups[0].not' is empty"),
        ({"groups": [{"any": [{}]}]}, "'groups[0].any[0]' is empty"),
        ({"groups": [{"any": [{"not": None}]}]}, "'groups[0].any[0]' is empty"),
        ({"groups": [{"not": {"lr": 1}}]}, "'groups[0].not' has the unknown key 'lr'"),
        ({"groups": [{"tag": "head"}, {"tagged": "haed"}]}, "no earlier entry gives"),
        ({"groups": [{"rule": "sgd", "eps": 1e-8}]}, "unknown key 'eps'"),
        ({"groups": [{"eps": "small"}]}, "In 'groups[0]': 'eps'"),
        (
            {"groups": [{"schedule": {"name": "constant", "warmup_steps": -1}}]},
            "groups[0].schedule.warmup_steps",
        ),
        ({"groups": [{}] * 10_001}, "10,000 entries"),
    ],
)
def test_a_bad_recipe_is_refused_by_key(data, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        Recipe(data)


@pytest.mark.parametrize("keyword", ["total_steps", "warmup_steps"])
def test_a_keyword_that_cannot_reach_the_schedule_is_refused(keyword):
    with pytest.raises(ValueError, match=f"'{keyword}' cannot change"):
        Recipe({"schedule": {"shape": "linear", "length": 10}}, **{keyword: 5})


@pytest.mark.parametrize(("typed", "clean"), [("1e8", 10**8), (1e8, 10**8), ("True", True), (1, True)])
def test_the_cap_on_expert_groups_may_be_typed_like_any_number(typed, clean):
    assert repr(Recipe(moe_groups=typed).to_dict()["moe_groups"]) == repr(clean)


def test_a_misspelt_keyword_is_not_blamed_on_the_recipe():
    with pytest.raises(ValueError, match=r"'keywords' has .*'totl_steps'.*mean 'total_steps'"):
        Recipe({"lr": 1}, totl_steps=5)
