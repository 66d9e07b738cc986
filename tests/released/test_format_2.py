"""Files of format 2, for what differs from format 1. They must always load, so they are never written again.

They are made as those of format 1 are. Each format also has a folder with objects in model and optimizer.
"""

from pathlib import Path

import pytest
import torch
from test_format_1 import (
    RECIPES,
    advance,
    assert_goes_on_as_it_did,
    assert_goes_on_with_other_noise,
    assert_same,
    make,
)

import own_rules
import schuss
from saving import WithExtraState

FILES = Path(__file__).with_name("format-2")
CHANGED = {
    "everything": RECIPES["everything"],
    "torch_form": {"rule": "torch.adafactor"},
    "user_rule": {"rule": own_rules.example("mars").__name__, "gamma": 0.05, "ema_decay": 0.9},
    "user_matrix_rule": {"rule": own_rules.example("apollo").__name__, "rank": 2, "lr": 0.01},
    "narrow_soap": {"rule": "soap", "lr": 0.01, "state_dtype": "int8"},
    "stage": {"schedule": {"name": "linear", "total_steps": 20, "stage": "anneal"}, "skip_nonfinite": True},
}
EXTRA_STATE = {"seen": 3, "history": [torch.ones(2), 4]}
OWN_ENTRY = [torch.zeros(3), {"count": 1}]


@pytest.mark.parametrize("name", CHANGED)
def test_a_state_dict_loads_whole_and_goes_on_as_it_did(name):
    saved = torch.load(FILES / f"{name}.pt", weights_only=True)
    model, opt = make(CHANGED[name], saved["model"]["0.weight"].dtype)
    model.load_state_dict(saved["model"])
    opt.load_state_dict(saved["optimizer"])

    assert_same(opt.state_dict(), saved["optimizer"])
    if "state_dtype" in CHANGED[name]:
        assert_goes_on_with_other_noise(model, opt, saved, CHANGED[name])
    else:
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
