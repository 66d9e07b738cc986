"""What the front end learns from the engine about a rule, and about an error."""

import pytest

import schuss
from schuss import _engine

COSINE = {"schedule": {"name": "cosine"}}
DEEPSPEED = {"optimizer": {"type": "Adam", "params": {"lr": 0.1}}}


def rules_that(condition):
    return {name for name in _engine.rule_names() if condition(_engine.rule_traits(name))}


def test_the_traits_hold_for_a_rule_under_all_its_names():
    adam = {"adam", "adamw", "apex.adam", "adam8bit", "skip_step_adamw"}
    galore = {"galore_adamw", "galore_adamw8bit", "galore_adamw8bit_per_layer"}

    assert rules_that(lambda t: t.base == "adam") == adam
    assert rules_that(lambda t: t.projected == "adam") == galore
    assert rules_that(lambda t: t.adam) == {
        *adam,
        *galore,
        *("adamwschedulefree", "radamschedulefree", "nadam", "radam", "adamax", "ademamix", "stableadamw"),
    }
    assert rules_that(lambda t: t.global_sums) == {"prodigy"}
    assert rules_that(lambda t: t.reads_ndim) == {"adafactor", "torch.adafactor", "galore_adafactor"}
    assert rules_that(lambda t: t.elementwise) == {
        *adam,
        "sgd",
        "apex.sgd",
        "lion",
        "lionw",
        "skip_step_lion",
        *("adagrad", "rmsprop", "nadam", "radam", "adamax", "adadelta", "asgd", "rprop", "ademamix"),
    }
    assert rules_that(lambda t: t.operations == ["update_hessian"]) == {"sophiag"}
    assert rules_that(lambda t: "eval" in t.operations) == {
        "adamwschedulefree",
        "sgdschedulefree",
        "radamschedulefree",
    }


@pytest.mark.parametrize(
    ("config", "missing_key"),
    [
        (COSINE, "total_steps"),
        ({"groups": [{"role": "bias", **COSINE}]}, "total_steps"),
        ({"rule": "muon", "fallback": COSINE}, "total_steps"),
        (
            {**DEEPSPEED, "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}},
            "total_steps",
        ),
        ({"schedule": {"name": "cosine", "total_steps": -1}}, None),
        ({"total_steps": 10}, None),
    ],
)
def test_an_error_says_whether_the_length_of_the_run_would_mend_it(config, missing_key):
    with pytest.raises(ValueError, match=r"total_(num_)?steps") as caught:
        schuss.load_recipe(config)

    assert caught.value.missing_key == missing_key
    if missing_key:
        assert schuss.load_recipe(config, total_steps=5000).to_dict()
