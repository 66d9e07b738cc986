"""A checked recipe. The format is in docs/recipes.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from schuss import _engine

rule_defaults = _engine.rule_defaults  # for the dialects, which use nothing below this module


class Recipe:
    """How each parameter of a model is trained: a rule, its options, schedules and groups.

    `keywords` override `data`. They may also be `total_steps` and `warmup_steps`, which go to the schedule.
    Bad input raises ValueError.
    """

    def __init__(self, data: Mapping[str, Any] | Recipe | None = None, /, **keywords: Any) -> None:
        if isinstance(data, Recipe):
            data = data.to_dict()
        if not isinstance(data, Mapping | None):
            raise TypeError(
                f"A Recipe is made from a dictionary, not a {type(data).__name__}. "
                "To read a file, use schuss.load_recipe."
            )
        self._checked = _engine.Recipe(data or {}, keywords)

    def to_dict(self) -> dict[str, Any]:
        """The keys that were given, and `rule`, as new plain data."""
        return self._checked.to_dict()

    def lr_at(self, n: int, tokens_per_step: int | None = None) -> float:
        """The top-level rate that the next update uses, after `n` updates.

        `tokens_per_step` is needed only by a schedule that counts the tokens passed to `step`.
        """
        return self._checked.lr_at(n, tokens_per_step)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.to_dict() == other.to_dict()

    def __reduce__(self) -> tuple[type[Recipe], tuple[dict[str, Any]]]:
        return type(self), (self.to_dict(),)

    def __repr__(self) -> str:
        return f"Recipe({self.to_dict()!r})"
