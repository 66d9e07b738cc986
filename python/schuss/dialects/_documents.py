"""Turns the text of a config into plain data: YAML, JSON, Hjson or the words of a command line."""

import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # An alias counts as all that it stands for.

_TOO_DEEP = f"It is nested more than {MAX_DEPTH} levels deep. Flatten it."
_TOO_MANY = f"It holds more than {MAX_VALUES:,} values once aliases are expanded. Remove some."

_FIRST_LINE = re.compile(r"^[ \t]*([^#\s].*)", re.MULTILINE)
_YAML_START = re.compile(r"---|%YAML|- |\S+[ \t]*:(\s|$)")
_FLAG = re.compile(r"(^|[\s\"'(])--[A-Za-z]")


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

    found = _FIRST_LINE.search(text)
    first = found[1] if found else ""
    if first.startswith(("{", "[", "//", "/*")) and path.suffix.lower() not in (".yaml", ".yml"):
        return _read_json(text)
    if not first.startswith(("{", "[")) and not _YAML_START.match(first) and has_flags(text):
        return split_command_line(text)
    return read_yaml(text)


def has_flags(text: str) -> bool:
    return _FLAG.search(text) is not None


def split_command_line(text: str) -> list[str]:
    """Splits as a shell would, and expands nothing."""
    try:
        return shlex.split(re.sub(r"\\[ \t]*$", "", text, flags=re.MULTILINE), comments=True)
    except ValueError as error:
        raise ValueError(f"It cannot be split into flags: {error}.") from None


def check_limits(document: Any) -> None:
    """Bounds the depth and size of data, which may be cyclic if it was made in Python."""
    pending, count = [(document, 1)], 1
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict | list | tuple):
            count += len(value)
            if depth > MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            if count > MAX_VALUES:
                raise ValueError(_TOO_MANY)
            pending += ((item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))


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
        raise ValueError(_TOO_DEEP) from None


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"The key '{key}' is repeated. Keep one.")
        mapping[key] = value
    return mapping


@dataclass(frozen=True, repr=False)
class _Tagged:
    """Stands for a YAML value with a custom tag, which is never built. No key that we read accepts it."""

    tag: str

    def __repr__(self) -> str:
        return f"a value tagged {self.tag}"


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    pass


_Loader.add_constructor(None, lambda _, node: _Tagged(node.tag))
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_yaml_seq)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)


def read_yaml(text: str) -> Any:
    try:
        _check_yaml(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        # The line's repr shows the usual causes, which an editor hides: a tab or a no-break space.
        line = "".join(text.split("\n")[mark.line : mark.line + 1]) if mark else ""
        place = f" at line {mark.line + 1}, {line[:80]!r}" if mark else ""
        why = " ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"It is not valid YAML{place}: {why}.") from None
    except (yaml.YAMLError, LookupError) as error:  # The latter: text that does not fit its !!tag.
        raise ValueError(f"It is not valid YAML: {str(error).splitlines()[0]}.") from None


@dataclass
class _OpenCollection:
    anchor: str | None
    count_before: int
    keys: set[str] | None  # None for a sequence.
    children: int = 0


def _check_yaml(text: str) -> None:
    """Finds excess and repeated keys in the stream of events, before anything is built or expanded."""
    stack: list[_OpenCollection] = []
    sizes: dict[str | None, int] = {}
    count = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            sizes[closed.anchor] = count - closed.count_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        if stack:
            _note_child(stack[-1], event)
        if isinstance(event, yaml.CollectionStartEvent):
            keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None
            stack.append(_OpenCollection(event.anchor, count, keys))
            sizes[event.anchor] = MAX_VALUES  # An alias inside its own anchor never ends.
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(stack) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if count > MAX_VALUES:
            raise ValueError(_TOO_MANY)


def _note_child(parent: _OpenCollection, event: Any) -> None:
    is_key = parent.children % 2 == 0
    parent.children += 1
    if parent.keys is not None and is_key and isinstance(event, yaml.ScalarEvent) and event.value != "<<":
        line = event.start_mark.line + 1 if event.start_mark else "?"
        if event.value in parent.keys:
            raise ValueError(f"The key '{event.value}' is repeated at line {line}. Keep one.")
        if event.value.lstrip(" ")[:1].isspace():
            raise ValueError(f"Line {line} is indented with {event.value[0]!r}. Use plain spaces.")
        parent.keys.add(event.value)
