"""How deep and how large a config may be."""

from typing import Any

MAX_DEPTH = 32
MAX_VALUES = 200_000  # An alias counts as all that it stands for.

TOO_DEEP = f"It is nested more than {MAX_DEPTH} levels deep. Flatten it."
TOO_MANY = f"It holds more than {MAX_VALUES:,} values once aliases are expanded. Remove some."


def check_limits(document: Any) -> None:
    """Bounds the depth and size of data, which may be cyclic if it was made in Python."""
    pending, count = [(document, 1)], 1
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict | list | tuple):
            count += len(value)
            if depth > MAX_DEPTH:
                raise ValueError(TOO_DEEP)
            if count > MAX_VALUES:
                raise ValueError(TOO_MANY)
            pending += ((item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
