"""The small configs and the model that the tests of the dialects share."""

import warnings
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

import schuss

CONFIGS = Path(__file__).parent / "configs"
SAMPLES = {path.stem: path for path in sorted(CONFIGS.iterdir())}


def small_model():
    torch.manual_seed(0)
    block = nn.Sequential(OrderedDict(ln=nn.LayerNorm(8), fc=nn.Linear(8, 8)))
    return nn.Sequential(
        OrderedDict(embedding=nn.Embedding(11, 8), blk=block, head=nn.Linear(8, 11, bias=False))
    )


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
