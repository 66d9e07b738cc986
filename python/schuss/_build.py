"""From a model and a recipe to an optimizer."""

from __future__ import annotations

import logging
import warnings
from typing import Any, TypeVar

from schuss._distributed.collectives import is_process_group
from schuss._distributed.dtensors import is_dtensor
from schuss._model import Inventory, Model
from schuss._plan import Plan, Predicates, as_recipe, plan_of
from schuss._recipe import Recipe
from schuss._rules.user_matrix import finding_shapes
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
    recipe = as_recipe(recipe, inventory, keywords)
    if recipe.to_dict().get("shard") and "shard" not in keywords and inventory.is_under_fsdp2():
        recipe = Recipe(recipe, shard=False)  # FSDP2 shards the state already, as a config's ZeRO stage asks
    return build_as(Optimizer, inventory, recipe, predicates, **ranks)


def build_as(
    cls: type[_Built],
    inventory: Inventory,
    recipe: Recipe,
    predicates: Predicates | None = None,
    **process_groups: Any,
) -> _Built:
    """For a host that needs a subclass."""
    with finding_shapes(enabled=_log.isEnabledFor(logging.INFO)):  # which only the report needs
        planned = plan_of(inventory, recipe, predicates)
    _refuse_shard_of_dtensors(planned)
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


def _refuse_shard_of_dtensors(planned: Plan) -> None:
    """The first step would, but by then a run has loaded its data and compiled its model."""
    for group in planned.groups:
        for name, param in zip(group.names, group.params, strict=True):
            if group.options.get("shard") and is_dtensor(param):
                raise ValueError(
                    f"'{name}' is a DTensor, whose state is placed like itself, so 'shard' or a ZeRO stage "
                    "cannot apply. Pass shard=False, and use fully_shard to divide it among the ranks."
                )
