"""Files that the first release saved. They must always load, so they are never written again.

Each checkpoint has a model's weights and its optimizer's state dict after 5 steps of `advance`, and the
weights after 3 more.
"""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

import schuss
from ranks import on_ranks

FILES = Path(__file__).with_name("format-1")
RECIPES = json.loads((FILES / "recipes.json").read_text("utf-8"))


def make(recipe, dtype):
    # The one large matrix is as small as narrow state allows.
    side = 64 if "state_dtype" in recipe else 4
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(side, side), nn.LayerNorm(4)).to(dtype)
    return model, schuss.build(model, recipe)


def advance(model, opt, steps):
    opt.train()
    for step in steps:
        for p in model.parameters():
            k = torch.arange(p.numel())
            values = ((k * k * 7 + k * (3 + 11 * step) + 13 * step * step) % 251 - 125) / 1024
            p.grad = opt.scale(values).view(p.shape).to(p.dtype)
        opt.update_hessian()
        opt.step()


def assert_goes_on_as_it_did(model, opt, saved):
    advance(model, opt, range(5, 8))
    for name, weight in model.state_dict().items():
        # Matrix products differ in rounding between machines, and may move a 16-bit weight by one place.
        before, after = saved["model"][name].float(), saved["later"][name].float()
        assert (weight.float() - after).norm() <= 1e-3 * (after - before).norm(), name


def assert_goes_on_with_other_noise(model, opt, saved, recipe):
    """Rounding noise is not part of the format. Ours must stray no further than the release's did from a run
    that starts from the same state, and keeps everything in fp32."""
    exact_model, exact = make({**recipe, "master": "fp32", "state_dtype": "fp32"}, torch.bfloat16)
    exact_model.load_state_dict(saved["model"])
    exact.load_state_dict(copy.deepcopy(saved["optimizer"]))
    advance(exact_model, exact, range(5, 8))
    advance(model, opt, range(5, 8))

    def distance(weights):
        return (weights["1.weight"].float() - exact_model[1].weight.detach().float()).norm()

    assert distance(model.state_dict()) <= 1.1 * distance(saved["later"]) < 0.1 * distance(saved["model"])


def assert_same(ours, saved):
    if isinstance(saved, torch.Tensor):
        torch.testing.assert_close(ours, saved, rtol=0, atol=0)
    elif isinstance(saved, dict):
        for key, value in saved.items():
            assert_same(ours[key], value)
    elif isinstance(saved, list | tuple):
        for mine, value in zip(ours, saved, strict=True):
            assert_same(mine, value)
    else:
        assert ours == saved


def assert_asks_for_no_more(opt, saved):
    """torch.distributed.checkpoint fails on any key that the live state dict has and the checkpoint lacks."""
    ours, theirs = (flatten_state_dict(each)[0] for each in (opt.state_dict(), saved))
    assert not ours.keys() - theirs.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_a_state_dict_loads_whole_and_goes_on_as_it_did(name):
    saved = torch.load(FILES / f"{name}.pt", weights_only=True)
    model, opt = make(RECIPES[name], saved["model"]["0.weight"].dtype)
    model.load_state_dict(saved["model"])
    opt.load_state_dict(saved["optimizer"])

    loaded = opt.state_dict()
    # Format 2 has its own number, and saves a note beside the decay of 8-bit state.
    for group, live in zip(loaded["param_groups"], opt.param_groups, strict=True):
        group.update(format_version=1, weight_decay=live["weight_decay"])
    assert_same(loaded["state"], saved["optimizer"]["state"])
    assert_same(loaded["param_groups"], saved["optimizer"]["param_groups"])
    assert_asks_for_no_more(opt, saved["optimizer"])
    if "state_dtype" in RECIPES[name]:
        assert_goes_on_with_other_noise(model, opt, saved, RECIPES[name])
    else:
        assert_goes_on_as_it_did(model, opt, saved)


def test_a_folder_of_save_checkpoint_loads_and_goes_on_as_it_did():
    model, opt = make(RECIPES["everything"], torch.bfloat16)

    assert schuss.load_checkpoint(FILES / "folder", model, opt) == {"step": 5}
    saved = torch.load(FILES / "everything.pt", weights_only=True)
    assert_same(opt.state_dict()["state"], saved["optimizer"]["state"])
    assert_goes_on_with_other_noise(model, opt, saved, RECIPES["everything"])


def _continue_from_pickles(names):
    for version, name in names:
        saved = torch.load(FILES.with_name(f"format-{version}") / "pickles.pt", weights_only=True)[name]
        assert_goes_on_as_it_did(*pickle.loads(saved["pickle"]), saved)


def test_pickled_optimizers_of_each_format_go_on_as_they_did():
    names = [(version, name) for version in (1, 2) for name in ("AdamW", "Muon", "build", "sharded")]
    on_ranks(1, _continue_from_pickles, [*names, (2, "NAdam"), (2, "Prodigy")])


def test_a_recipe_file_gives_the_groups_and_rates_that_it_did():
    layers = {"tokens": nn.Embedding(8, 4), "qkv": nn.Linear(4, 12), "norm": nn.LayerNorm(4)}
    model = nn.ModuleDict({**layers, "frozen": nn.Linear(4, 4), "lm_head": nn.Linear(4, 8, bias=False)})
    groups = schuss.plan(model, FILES / "recipe.yaml").groups

    found = [
        (group.names, group.options["rule"], group.options["weight_decay"], group.value_at("lr", 10))
        for group in groups
    ]
    assert found == [
        (["tokens.weight", "qkv.bias", "norm.weight", "norm.bias"], "adamw", 0, pytest.approx(3e-4)),
        (["qkv.weight"], "muon", 0.1, pytest.approx(0.02)),
        (["lm_head.weight"], "lion", 0.2, pytest.approx(1.5e-4)),
    ]
    assert groups[1].value_at("lr", 100) == pytest.approx(0.002)
    assert (groups[1].options["num_heads"], groups[2].options["tags"]) == (3, ["head"])
