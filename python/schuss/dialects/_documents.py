"""Turns the text of a config into plain data: YAML, JSON, Hjson, TOML or the words of a command line."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from schuss.dialects._flags import has_flags, split_command_line
from schuss.dialects._limits import TOO_DEEP

MAX_BYTES = 4 * 2**20

_FIRST_LINE = re.compile(r"^[ \t]*([^#\s].*)", re.MULTILINE)
_YAML_START = re.compile(r"---|%YAML|- |\S+[ \t]*:(\s|$)")
_TOML_START = re.compile(r"\[[A-Za-z_][\w.-]*\][ \t]*(#|$)|[A-Za-z_][\w.-]*[ \t]+=")
_SCRIPT = re.compile(r"\A#!|^[ \t]*(\w+ +(-\w+ +)?)?\w+\+?=", re.MULTILINE)  # Or any with an assignment.


def read_document(path: Path) -> Any:
    """The content of a file as dictionaries, lists and scalars. A command line becomes a list of words."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"It is larger than {MAX_BYTES // 2**20} MiB. Keep only the optimizer's sections.")
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"Byte {error.start} is not UTF-8 text. Save the file as UTF-8.") from None
    try:
        return _parse(text, path.suffix.lower())
    except ValueError as error:
        before, space, _ = text.partition("\xa0")  # An editor does not show it, and web pages are full of it.
        line = before.count("\n") + 1
        raise ValueError(f"{error} Line {line} has a no-break space." if space else str(error)) from None


def _parse(text: str, suffix: str) -> Any:
    found = _FIRST_LINE.search(text)
    first = found[1] if found else ""
    if suffix == ".toml" or _TOML_START.match(first):
        return _read_toml(text)
    if first.startswith(("{", "[", "//", "/*")) and suffix not in (".yaml", ".yml"):
        return _read_json(text)
    if not first.startswith(("{", "[")) and not _YAML_START.match(first) and has_flags(text):
        return read_words(text)
    from schuss.dialects._yaml import read_yaml

    return read_yaml(text)


def read_words(text: str) -> list[str]:
    """Those of a command line, or of the command that a shell script launches."""
    if not _SCRIPT.search(text):
        return split_command_line(text)
    from schuss.dialects._scripts import read_script

    return read_script(re.sub(r"\\[ \t]+$", r"\\", text, flags=re.MULTILINE))


def _read_toml(text: str) -> Any:
    import tomli

    try:
        return tomli.loads(text) or None
    except tomli.TOMLDecodeError as error:
        raise ValueError(f"It is not valid TOML. {error}.") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _read_json(text: str) -> Any:
    try:
        try:
            return json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as strict:
            # DeepSpeed reads its files as Hjson, so comments and trailing commas are common.
            import hjson  # type: ignore[import-untyped]

            try:
                return hjson.loads(text, object_pairs_hook=_without_repeats)
            except (hjson.HjsonDecodeError, IndexError, OverflowError):
                raise ValueError(f"It is not valid JSON. {strict}.") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"The key '{key}' is repeated. Keep one.")
        mapping[key] = value
    return mapping
