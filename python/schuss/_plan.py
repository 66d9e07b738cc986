"""The groups that a recipe makes of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor

from schuss import _engine
from schuss._distributed.collectives import is_process_group
from schuss._model import Inventory, Model
from schuss._recipe import Recipe
from schuss._rules.user_matrix import finding_shapes
from schuss._text import table
from schuss.dialects import RecipeSource, load_recipe

if TYPE_CHECKING:
    from schuss._memory.footprint import Group
    from schuss._memory.report import Memory

Predicates: TypeAlias = Mapping[str, Callable[[str, Tensor], bool]]


@dataclass(frozen=True)
class PlannedGroup:
    """The parameters that the same entries of a recipe select, and the options that they get."""

    names: list[str]
    roles: list[str]
    entries: list[int]
    options: dict[str, Any]
    elements: int
    state_bytes: int
    params: list[Tensor] = field(repr=False, compare=False)
    reasons: list[str] = field(repr=False, compare=False)

    def value_at(self, key: str, n: int, tokens_per_step: int | None = None) -> float | None:
        """The scheduled option `key` after `n` updates, or None if the group does not set it."""
        return _engine.scheduled_value(self.options, key, n, tokens_per_step)

    @property
    def horizon(self) -> int | None:
        """The step at which the group's schedules reach the end of their last stage."""
        return _engine.horizon_of(self.options)


@dataclass(frozen=True)
class Plan:
    """Every parameter of a model is in one of `groups`, or in `left_out` with the reason."""

    groups: list[PlannedGroup]
    left_out: dict[str, str]
    warnings: list[str]
    _source: tuple[Inventory, Recipe, Predicates | None] = field(repr=False, compare=False)

    @property
    def state_bytes(self) -> int:
        return sum(group.state_bytes for group in self.groups)

    def to_dict(self) -> dict[str, Any]:
        groups = [{k: v for k, v in vars(group).items() if k != "params"} for group in self.groups]
        shown = {"left_out": self.left_out, "warnings": self.warnings, "state_bytes": self.state_bytes}
        return {"groups": groups, **shown}

    def memory(self, world_size: int = 1, *, fsdp: bool = False, device: str = "cuda") -> Memory:
        """The fullest rank's peak without activations, beside torch's AdamW and each other storage choice.

        With `fsdp`, FSDP2 shards the model; otherwise each rank has it all. `device` is "cuda" or "cpu".
        """
        from schuss._memory.report import report
        from schuss._memory.tensors import weights_of

        inventory, recipe, predicates = self._source
        weights = {weight.name: weight for weight in weights_of(inventory)}

        def replan(keywords: Mapping[str, Any]) -> list[Group]:
            planned = plan_of(inventory, Recipe(recipe, **keywords), predicates) if keywords else self
            return [(group.options, [weights[name] for name in group.names]) for group in planned.groups]

        with finding_shapes():
            return report(list(weights.values()), replan, world_size, fsdp, device)

    def __str__(self) -> str:
        rows = [["group", "rule", "lr", "decay", "tensors", "elements", "state bytes", "entries", "members"]]
        rows += [[str(position), *_cells(group)] for position, group in enumerate(self.groups)]
        lines = table(rows)
        lines.append(f"State: {self.state_bytes:,} bytes")
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            by_reason.setdefault(reason, []).append(name)
        lines += [f"Left out, {reason}: {_some(names)}" for reason, names in by_reason.items()]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join(lines)


def _some(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2:,} more" if len(names) > 2 else "")


def _rule(group: PlannedGroup) -> str:
    """With what tells a matrix rule's groups apart."""
    options = group.options
    is_cut = options.get("flatten") is not None and any(param.ndim > 2 for param in group.params)
    words = {
        options["rule"]: True,
        f"rank {options.get('rank')}": options.get("rank"),
        "transposed": options.get("transposed"),
        f"{options.get('num_heads')} heads": (options.get("num_heads") or 1) > 1,
        "flattened" if options.get("flatten") else "stacked": is_cut,
    }
    return ", ".join(word for word, applies in words.items() if applies)


def _cells(group: PlannedGroup) -> list[str]:
    rates = (group.options[key] for key in ("lr", "weight_decay"))
    roles = ", ".join(f"{count:,} {role}" for role, count in Counter(group.roles).items())
    return [
        _rule(group),
        *("-" if rate is None else f"{rate:.4g}" for rate in rates),
        *(f"{count:,}" for count in (len(group.names), group.elements, group.state_bytes)),
        ", ".join(map(str, group.entries)) or "-",
        f"{roles}: {_some(group.names)}",
    ]


def as_recipe(source: RecipeSource | None, inventory: Inventory, keywords: Mapping[str, Any]) -> Recipe:
    fp16 = any(described.dtype == "float16" and described.trainable for described in inventory.described)
    # A recipe is plain data, so it only learns that there is a process group.
    ranks = {"shard": True} if is_process_group(keywords.get("shard")) else {}
    return load_recipe({} if source is None else source, **{"fp16": fp16, **keywords, **ranks})


def plan(
    model: Model,
    recipe: RecipeSource | None = None,
    *,
    predicates: Predicates | None = None,
    **keywords: Any,
) -> Plan:
    """Sorts the parameters of `model` into groups, without reading a weight or allocating state.

    `keywords` override the recipe. `predicates` maps a tag to a function of a parameter's name and tensor,
    which replaces the selectors of the entries that give that tag.
    """
    inventory = Inventory(model)
    with finding_shapes():
        return plan_of(inventory, as_recipe(recipe, inventory, keywords), predicates)


def plan_of(inventory: Inventory, recipe: Recipe, predicates: Predicates | None) -> Plan:
    names = [described.name for described in inventory.described]
    tensors = inventory.tensors
    if recipe.to_dict().get("per_head_muon"):
        inventory.find_attention_heads()

    def by_position(predicate: Callable[[str, Tensor], bool]) -> Callable[[int], bool]:
        return lambda position: bool(predicate(names[position], tensors[position]))

    tests = {tag: by_position(predicate) for tag, predicate in (predicates or {}).items()}
    found, left_out, warnings = recipe._checked.plan(inventory.described, tests)
    groups = [
        PlannedGroup(
            [names[i] for i in members],
            roles,
            entries,
            options,
            elements,
            state,
            [tensors[i] for i in members],
            reasons,
        )
        for members, roles, entries, options, elements, state, reasons in found
    ]
    return Plan(groups, left_out, warnings, (inventory, recipe, predicates))
