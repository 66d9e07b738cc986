"""Covering samples, by which `make test` runs every value of a product but leaves most combinations to
`make test-slow`."""

import itertools
import random


def covering(rows, seed=0):
    """A few of these tuples, in their order, in which each column still has all of its values."""
    cells = [set(enumerate(row)) for row in rows]
    order = random.Random(seed).sample(range(len(rows)), len(rows))
    missing, chosen = set().union(*cells), []
    while missing:
        chosen.append(max(order, key=lambda number: len(cells[number] & missing)))
        missing -= cells[chosen[-1]]
    return [rows[number] for number in sorted(chosen)]


def sampled_product(*axes):
    """The part of itertools.product that has each value once or more. It is the same on every rank."""
    axes = [list(axis) for axis in axes]
    rows = covering(list(itertools.product(*(range(len(axis)) for axis in axes))), repr(list(map(len, axes))))
    return [tuple(axis[i] for axis, i in zip(axes, row, strict=True)) for row in rows]
