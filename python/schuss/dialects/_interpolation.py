"""Resolves OmegaConf's ${...} in the values that are read, and in no others.

OmegaConf parses the text and we supply the look-ups, so the resolvers that a program has registered with
it, which may search the disk, are never run.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from schuss.dialects._section import Keys, is_list

MAX_LOOKUPS = 32  # For one value.
MAX_LENGTH = 1_000  # Of a value with ${...}, and of the text that it refers to.


class Interpolation:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._lookups = 0
        self.referred_to: set[str] = set()  # Keys of the top level.

    def resolve(self, keys: Keys, value: Any) -> Any:
        if not _is_interpolated(value):
            return value
        from omegaconf.errors import OmegaConfBaseException  # Slow to import, and seldom needed.

        self._lookups = 0
        try:
            return self._evaluate(keys, value)
        except (ValueError, OmegaConfBaseException, RecursionError) as error:
            why = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:200]
            raise ValueError(f"'{'.'.join(map(str, keys))}' cannot be resolved: {why}.") from None

    def _evaluate(self, keys: Keys, value: Any) -> Any:
        from omegaconf.grammar_parser import parse
        from omegaconf.grammar_visitor import GrammarVisitor

        if isinstance(value, str) and len(value) > MAX_LENGTH:
            raise ValueError(f"it involves text of more than {MAX_LENGTH:,} characters")
        if not _is_interpolated(value):
            return value
        visitor = GrammarVisitor(
            lambda path, _: self._look_up(keys, getattr(path, "raw", str(path))), _environment, memo=None
        )
        return visitor.visit(parse(value))

    def _look_up(self, origin: Keys, path: str) -> Any:
        self._lookups += 1
        if self._lookups > MAX_LOOKUPS:
            raise ValueError(f"it refers to itself, or needs more than {MAX_LOOKUPS} look-ups")
        dots = len(path) - len(path.lstrip("."))
        wanted = (*(origin[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", path))
        self.referred_to.update(map(str, wanted[:1]))
        value: Any = self._root
        for depth, key in enumerate(wanted, start=1):
            if is_list(value):
                value, key = {str(position): item for position, item in enumerate(value)}, str(key)
            if not isinstance(value, Mapping) or key not in value:
                raise ValueError(f"there is no key '{path}'")
            value = self._evaluate(wanted[:depth], value[key])
        return value


def _is_interpolated(value: object) -> bool:
    return isinstance(value, str) and "${" in value


def _environment(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
    if name != "oc.env":
        raise ValueError(f"the resolver '{name}' is never run. Write the value itself")
    if len(args) not in (1, 2):
        raise ValueError(f"oc.env takes a name and a default, but has ({', '.join(args_str)})")
    if len(args) == 1 and str(args[0]) not in os.environ:
        raise ValueError(f"the environment variable {args[0]} is not set")
    return os.environ.get(str(args[0]), args[-1])
