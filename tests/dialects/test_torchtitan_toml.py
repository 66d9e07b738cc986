"""torchtitan's TOML. Its current release reads none, so the rates here are known answers."""

import math

import pytest
from samples import SAMPLES, option_by_name, rates

import schuss


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ({}, [0.5, 1, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ({"warmup_steps": 0, "total_steps": 16}, [1 - n / 16 for n in range(8)]),
        ({"warmup_steps": 200}, [n / 8 for n in range(1, 9)]),
        ({"decay_ratio": 0}, [0.5, 1, 1, 1, 1, 1, 1, 1]),
        ({"decay_ratio": 0.5, "decay_type": "sqrt"}, [0.5, 1, 1, 1, 1, 0.5, 0.292893, 0.133975]),
        (
            {"decay_ratio": 0.9, "decay_type": "cosine", "min_lr_factor": 0.2},
            [0.5, 1, 1, 0.946410, 0.8, 0.6, 0.4, 0.253590],
        ),
    ],
)
def test_the_rates_are_torchtitans(scheduler, expected):
    config = {
        "optimizer": {"lr": 1},
        "lr_scheduler": {"warmup_steps": 2} | scheduler,
        "training": {"steps": 8},
    }
    assert rates(schuss.load_recipe(config), range(8)) == pytest.approx(expected, abs=1e-6)


def test_everything_decays():
    assert set(option_by_name(SAMPLES["torchtitan"], "weight_decay").values()) == {0.05}


@pytest.mark.parametrize(
    ("optimizer", "training", "expected"),
    [
        (
            {},
            {},
            {"rule": "adamw", "lr": 8e-4, "betas": [0.9, 0.95], "weight_decay": 0.1, "max_grad_norm": 1},
        ),
        ({"name": "Adam"}, {"max_norm": math.inf}, {"rule": "adam", "max_grad_norm": math.inf}),
        ({"early_step_in_backward": True}, {}, {"in_backward": True, "max_grad_norm": None}),
        ({}, {"dtype": "bfloat16"}, {"state_dtype": "bf16", "master": "none"}),
    ],
)
def test_keys_mean_what_they_do_in_torchtitan(optimizer, training, expected):
    recipe = schuss.load_recipe({"optimizer": optimizer, "training": {"steps": 9} | training}).to_dict()
    assert {key: recipe[key] for key in expected} == expected


def test_a_recipe_may_be_toml_too(tmp_path):
    (tmp_path / "recipe").write_text('lr = 0.5\n[[groups]]\nrole = "bias"\nweight_decay = 0')
    expected = schuss.Recipe({"lr": 0.5, "groups": [{"role": "bias", "weight_decay": 0}]})
    assert schuss.load_recipe(tmp_path / "recipe") == expected
