"""From a model and a recipe to an optimizer."""

from __future__ import annotations

import logging
import warnings
from typing import Any, TypeVar

from schuss._distributed.collectives import is_process_group
from schuss._model import Inventory, Model
from schuss._plan import Predicates, as_recipe, plan_of
from schuss._recipe import Recipe
from schuss._step.optimizer import Optimizer
from schuss._step.recipe_groups import RecipeGroups
from schuss.dialects import RecipeSource

_log = logging.getLogger("schuss")
_Built = TypeVar("_Built", bound=Optimizer)


def build(
    model: Model,
    recipe: RecipeSource | None = None,
    *,
    predicates: Predicates | None = None,
    **keywords: Any,
) -> Optimizer:
    """The optimizer for `model` with the groups that `schuss.plan` gives for the same arguments.

    It reports them to the logger "schuss", at level INFO.
    """
    inventory = Inventory(model)
    ranks = {"shard": keywords["shard"]} if is_process_group(keywords.get("shard")) else {}
    return build_as(Optimizer, inventory, as_recipe(recipe, inventory, keywords), predicates, **ranks)


def build_as(
    cls: type[_Built],
    inventory: Inventory,
    recipe: Recipe,
    predicates: Predicates | None = None,
    **process_groups: Any,
) -> _Built:
    """For a host that needs a subclass."""
    planned = plan_of(inventory, recipe, predicates)
    for warning in planned.warnings:
        warnings.warn(warning, stacklevel=3)
    groups = [
        {"params": group.params, "param_names": group.names, **group.options} for group in planned.groups
    ]
    optimizer = cls(groups, **recipe._checked.options() | process_groups)
    for wrapper in inventory.replicators:
        optimizer._process_groups.follow(wrapper)
    optimizer._recipe_groups = RecipeGroups(inventory, recipe, predicates)
    optimizer._recipe_groups.attach(optimizer)
    _log.info("Parameter groups:\n%s", planned)
    return optimizer
