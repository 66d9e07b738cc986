"""Files of format 2, for what differs from format 1. They must always load, so they are never written again.

They are made as those of format 1 are. Each format also has a folder with objects in model and optimizer.
"""

from functools import partial
from pathlib import Path

import pytest
import torch
from test_format_1 import (
    RECIPES,
    advance,
    assert_asks_for_no_more,
    assert_goes_on_as_it_did,
    assert_goes_on_with_other_noise,
    assert_same,
    make,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict

import own_rules
import schuss
from saving import WithExtraState
from schuss import _engine
from schuss._checkpoint import flattened

FILES = Path(__file__).with_name("format-2")
APOLLO = {"rule": own_rules.example("apollo").__name__, "rank": 2, "lr": 0.01}
LINEAR = {"name": "linear", "total_steps": 20}
RAMP = {"shape": "linear", "start": 0.5, "end": 0.9, "length": 10}
CHANGED = {
    "everything": RECIPES["everything"],
    "torch_form": {"rule": "torch.adafactor"},
    "user_rule": {"rule": own_rules.example("mars").__name__, "gamma": 0.05, "ema_decay": 0.9},
    "user_matrix_rule": APOLLO,
    "user_matrix_rule_in_parts": {**APOLLO, "groups": [{"match": "1.weight", "split_sizes": [2, 2]}]},
    "narrow_soap": {"rule": "soap", "lr": 0.01, "state_dtype": "int8"},
    "stage": {"schedule": {**LINEAR, "stage": "anneal"}, "skip_nonfinite": True},
    "modifiers": {
        **{"lr": 0.01, "schedule": LINEAR, "momentum_schedule": RAMP, "beta2_schedule": RAMP},
        **{"caution": True, "ema_decay": 0.9},
        "groups": [
            {"ndim": 2, "hyperball": True, "weight_decay": 0},
            {"ndim": 1, "cautious_wd": True, "corrected_weight_decay": True, "weight_decay": 0.1},
        ],
    },
    # The embedding was frozen at first, so its group is the last.
    "unfrozen": {"lr": 0.01, "groups": [{"role": "embedding", "lr_mult": 2}, {"ndim": 1, "weight_decay": 0}]},
    "muon_with_beta2": {"rule": "muon", "lr": 0.01, "ns_dtype": "fp32", "beta2": 0.9, "renormalize": True},
    "dion2": {"rule": "dion2", "ns_dtype": "fp32", "fraction": 0.5},
    "adadelta": {"rule": "adadelta"},
    "prodigy": {"rule": "prodigy", "d0": 1e-3, "d_coef": 10.0},
    "radamschedulefree": {"rule": "radamschedulefree", "lr": 0.1},
    "rmsprop": {"rule": "rmsprop", "momentum": 0.9, "centered": True},
    **{
        rule: {"rule": rule, "lr": 0.01}
        for rule in ("adagrad", "adamax", "ademamix", "asgd", "nadam", "radam", "rprop", "stableadamw")
    },
}
# One run in bf16, as it was saved for each of the hosts in FORMS.
HOSTED = {"lr": 0.01, "schedule": LINEAR, "skip_sigma": 6, "groups": [{"ndim": 1, "weight_decay": 0}]}
EXTRA_STATE = {"seen": 3, "history": [torch.ones(2), 4]}
OWN_ENTRY = [torch.zeros(3), {"count": 1}]


@pytest.mark.parametrize("name", CHANGED)
def test_a_state_dict_loads_whole_and_goes_on_as_it_did(name):
    saved = torch.load(FILES / f"{name}.pt", weights_only=True)
    model, opt = make(CHANGED[name], saved["model"]["0.weight"].dtype)
    model.load_state_dict(saved["model"])
    opt.load_state_dict(saved["optimizer"])

    assert_same(opt.state_dict(), saved["optimizer"])
    assert_asks_for_no_more(opt, saved["optimizer"])
    if "state_dtype" in CHANGED[name]:
        assert_goes_on_with_other_noise(model, opt, saved, CHANGED[name])
    else:
        assert_goes_on_as_it_did(model, opt, saved)


def test_every_rule_has_a_file():
    def base(recipe):
        return _engine.rule_traits(recipe.get("rule", "adamw")).base

    saved = set(map(base, (*RECIPES.values(), *CHANGED.values())))
    assert {base({"rule": rule}) for rule in _engine.rule_names()} <= saved


def load_directly(model, opt, saved):
    opt.load_state_dict(saved)


def load_by_torch(model, opt, saved, **options):
    set_optimizer_state_dict(model, opt, saved, options=StateDictOptions(**options))


def load_as_a_pretraining_host(model, opt, saved):
    opt.register_load_state_dict_pre_hook(flattened.restored)
    opt.load_state_dict(saved)


FORMS = {
    "torch_full": partial(load_by_torch, full_state_dict=True),  # of two ranks with `shard`
    "torch_flattened": partial(load_by_torch, flatten_optimizer_state_dict=True),
    "fsdp1": load_directly,
    "stock_trainer": load_directly,
    "pretraining_host": load_as_a_pretraining_host,
}


@pytest.mark.parametrize("form", FORMS)
def test_what_was_saved_for_a_host_goes_on_as_it_did(form):
    saved = torch.load(FILES / "hosted.pt", weights_only=True)
    model, opt = make(HOSTED, torch.bfloat16)
    model.load_state_dict(saved["model"])
    FORMS[form](model, opt, saved[form])

    assert_same(opt.state_dict(), saved["optimizer"])
    assert_goes_on_as_it_did(model, opt, saved)


def test_the_count_of_skipped_steps_loads():
    model, opt = make(CHANGED["stage"], torch.float32)
    opt.load_state_dict(torch.load(FILES / "stage.pt", weights_only=True)["optimizer"])
    advance(model, opt, [5])
    assert opt.metrics()["skipped_steps"] == 1


def test_a_folder_of_save_checkpoint_loads_whole():
    saved = torch.load(FILES / "everything.pt", weights_only=True)
    model, opt = make(CHANGED["everything"], torch.bfloat16)

    assert schuss.load_checkpoint(FILES / "folder", model, opt) == {"step": 5}
    assert_same(model.state_dict(), saved["model"])
    assert_same(opt.state_dict(), saved["optimizer"])


@pytest.mark.parametrize("version", [1, 2])
def test_extra_state_and_a_users_own_entries_load(version):
    model = WithExtraState()
    opt = schuss.AdamW(model.parameters())

    schuss.load_checkpoint(FILES.with_name(f"format-{version}") / "objects", model, opt)

    assert_same(model.extra, EXTRA_STATE)
    assert_same(opt.state[model.weight]["own"], OWN_ENTRY)
