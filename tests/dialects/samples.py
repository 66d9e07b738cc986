"""The small configs and the model that the tests of the dialects share."""

import warnings
from collections import OrderedDict
from pathlib import Path

import tomli
import torch
import yaml
from torch import nn

import schuss

CONFIGS = Path(__file__).parent / "configs"
SAMPLES = {path.stem: path for path in sorted(CONFIGS.iterdir())}


def parsed(dialect):
    return (tomli.loads if SAMPLES[dialect].suffix == ".toml" else yaml.safe_load)(
        SAMPLES[dialect].read_text()
    )


def small_model():
    torch.manual_seed(0)
    block = nn.Sequential(OrderedDict(ln=nn.LayerNorm(8), fc=nn.Linear(8, 8)))
    return nn.Sequential(
        OrderedDict(embedding=nn.Embedding(11, 8), blk=block, head=nn.Linear(8, 11, bias=False))
    )


def model_with(names):
    """A module with parameters of these names: a vector for a bias, otherwise a matrix."""
    model = nn.Module()
    for name in names:
        *path, leaf = name.split(".")
        owner = model
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(leaf, nn.Parameter(torch.zeros((2,) if leaf == "bias" else (2, 2))))
    return model


def quietly(source, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return schuss.load_recipe(source, **keywords)


def groups_by_name(recipe, model=None, **keywords):
    groups = schuss.plan(model or small_model(), recipe, **keywords).groups
    return {name: group for group in groups for name in group.names}


def option_by_name(recipe, key, model=None, **keywords):
    return {name: group.options[key] for name, group in groups_by_name(recipe, model, **keywords).items()}


def rates(recipe, steps):
    return [recipe.lr_at(n) for n in steps]
