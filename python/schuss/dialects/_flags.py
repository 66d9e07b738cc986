"""Sorts the words of a command line into flags and their values."""

import re
from collections.abc import Sequence
from typing import Any

from schuss.dialects._documents import split_command_line

# One hyphen or a dash makes a flag too, so that it is reported as a typo and not taken for a value.
_FLAG = re.compile(r"[-\u2013\u2014]+[A-Za-z]")
_FLAG_AND_VALUE = re.compile(r"--[\w.-]+\s")
_FLAGS_IN_VARIABLE = re.compile(r"(\w+)\+?=(.*\s)?--[A-Za-z]", re.DOTALL)
_VARIABLE = re.compile(r"\$\{?[\w@]")


class _Present:
    """The value of a flag that has none. It reads as true and as nothing else."""

    def __str__(self) -> str:
        return "true"

    def __repr__(self) -> str:
        return "given without a value"


def read_flags(words: Sequence[Any]) -> tuple[dict[str, Any], list[str]]:
    """Each flag's last value, a word or a list of them, and the variables that may hide more flags."""
    values: dict[str, list[str]] = {}
    hidden: list[str] = []
    current: list[str] | None = None
    for word in _single_words(words):
        if assignment := _FLAGS_IN_VARIABLE.match(word):
            raise ValueError(
                f"The variable {assignment[1]} holds flags. Give the flags alone, not the script."
            )
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            current = values[flag] = [value] if equals else []
        elif _VARIABLE.match(word) and current != []:
            hidden.append(word)
        elif current is not None:
            current.append(word)
    return {flag: v[0] if len(v) == 1 else v or _Present() for flag, v in values.items()}, hidden


def _single_words(words: Sequence[Any]) -> list[str]:
    single: list[str] = []
    for position, word in enumerate(words):
        if not isinstance(word, str | int | float):
            raise ValueError(f"A list must hold the words of a command line, but item {position} is no word.")
        text = str(word)
        single += split_command_line(text) if _FLAG_AND_VALUE.match(text) else [text]
    return single
