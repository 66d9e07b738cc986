"""Sorts the words of a command line into flags and their values."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

_LONG_FLAG = re.compile(r"(^|[\s\"'(])--[A-Za-z]")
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


class Conditional(str):
    """A word of a script that the launch may or may not get."""


class _Unsettled:
    """The value of a flag with such a word. No key that we read accepts it."""

    def __repr__(self) -> str:
        return "left to a condition of the script. Set it outside any branch"


def has_flags(text: str) -> bool:
    return _LONG_FLAG.search(text) is not None


def split_command_line(text: str) -> list[str]:
    """Splits as a shell would, and expands nothing."""
    try:
        return shlex.split(re.sub(r"\\[ \t]*$", "", text, flags=re.MULTILINE), comments=True)
    except ValueError as error:
        raise ValueError(f"It cannot be split into flags: {error}.") from None


def read_flags(words: Sequence[Any]) -> tuple[dict[str, Any], list[str]]:
    """Each flag's last value, a word or a list of them, and the variables that may hide more flags."""
    values: dict[str, list[str]] = {}
    hidden: list[str] = []
    is_conditional: dict[str, bool] = {}
    current: list[str] | None = None
    for word in _single_words(words):
        if assignment := _FLAGS_IN_VARIABLE.match(word):
            raise ValueError(
                f"The variable {assignment[1]} holds flags. Give the flags alone, not the script."
            )
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            current = values[flag] = [value] if equals else []
            is_conditional[flag] = isinstance(word, Conditional)
        elif _VARIABLE.match(word) and current != []:
            hidden.append(word)
        elif current is not None:
            current.append(word)
    return {flag: _value(given, is_conditional[flag]) for flag, given in values.items()}, hidden


def _value(words: list[str], is_conditional: bool) -> object:
    if is_conditional or any(isinstance(word, Conditional) for word in words):
        return _Unsettled()
    return words[0] if len(words) == 1 else words or _Present()


def _single_words(words: Sequence[Any]) -> list[str]:
    single: list[str] = []
    for position, word in enumerate(words):
        if not isinstance(word, str | int | float):
            raise ValueError(f"A list must hold the words of a command line, but item {position} is no word.")
        text = word if isinstance(word, Conditional) else str(word)
        single += split_command_line(text) if _FLAG_AND_VALUE.match(text) else [text]
    return single
