"""Reads YAML without building the objects that its tags name."""

from dataclasses import dataclass
from typing import Any

import yaml

from schuss.dialects._limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY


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
            raise ValueError(TOO_DEEP)
        if count > MAX_VALUES:
            raise ValueError(TOO_MANY)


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
