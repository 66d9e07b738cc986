"""Seeded damage to nested data and to text."""

import copy
import math

ODD_VALUES = [
    *(None, True, False, -1, 0, 1, 2, 3, 0.5, -0.0, 5e-324, 1e-30, 1e30, 1e308),
    *(math.inf, -math.inf, math.nan, 2**31, 2**53 + 1, 2**63 - 1, -(2**63), 10**30, 10**400),
    *("", " ", "auto", "x", "*", "[", "(", "${", "${x}", "1e999", "nan", "1T", "é\0", "\ud800", "x" * 5000),
    *([], [[]], [None], [1, 2], [0.5, 0.5, 0.5], ["x"], [{}], {}, {1: 2}, {"x": {}}, {"": None}),
]

_TAGS = ["!!int ", "!!float ", "!!bool ", "!!set ", "!!binary "]
_MARKS = [*"{}[]:,'\"#*&!$-=\n\t\\/0?|>%@\0\xa0", *_TAGS, "<<: "]


def places(value):
    """Every container in `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(data, rng, words=(), values=()):
    """Drops, replaces, renames, repeats or adds an entry. `words` and `values` are more to put in."""
    found = list(places(data))
    if not found:
        return
    (holder, key), (other, other_key) = rng.choice(found), rng.choice(found)
    word = rng.choice(words or ["x"])
    pools = [ODD_VALUES, [other[other_key]], [word, {word: {}}, 0.1, 4, True], values or ODD_VALUES]
    value = copy.deepcopy(rng.choice(rng.choice(pools)))
    kind = rng.choices(["drop", "replace", "wrap", "rename", "add"], weights=[2, 6, 1, 1, 5])[0]
    if kind == "drop":
        del holder[key]
    elif kind == "replace":
        holder[key] = value
    elif kind == "wrap":
        holder[key] = rng.choice([[holder[key]], {word: holder[key]}])
    elif isinstance(holder, list):
        holder[key:key] = [value] if kind == "rename" else [word, value]
    elif kind == "rename":
        holder[rng.choice([word, other_key, None])] = holder.pop(key)
    else:
        holder[word] = value


def mutate_text(text, rng):
    """Cuts the text short, mistypes it, or moves a piece of it."""
    cut, start = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
    if rng.random() < 0.1:
        return text[:cut]
    piece = rng.choice(_MARKS) if rng.random() < 0.7 else text[start : start + rng.randrange(40)]
    return text[:cut] + piece + text[cut + rng.randrange(4) :]
