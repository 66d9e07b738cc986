"""A rule's formula as a graph. Equal expressions are one node, so each is computed once."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

MAX_DEPTH = 200

ELEMENT_INPUTS = ("grad", "weight", "state")
COMPARISONS = ("lt", "le", "eq", "ne")  # Their values are 0 and 1.


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    args: tuple[Node, ...]
    value: float  # a constant, or the position of a state or an option
    depth: int
    per_element: bool  # or else it is one number for the tensor, computed in double
    reads_tensors: bool

    def __add__(self, other: Node | float) -> Node:
        return node("add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return node("sub", self, other)

    def __mul__(self, other: Node | float) -> Node:
        return node("mul", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        divisor = as_node(other)
        if self.per_element and not divisor.reads_tensors:  # as torch does on a GPU
            return self * node("div", 1, divisor)
        return node("div", self, divisor)


_nodes: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()


def node(op: str, *operands: Node | float, value: float = 0) -> Node:
    args = tuple(map(as_node, operands))
    depth = 1 + max((arg.depth for arg in args), default=0)
    if depth > MAX_DEPTH:
        raise ValueError(f"a value takes more than {MAX_DEPTH} operations in a row. Shorten the formula.")
    is_input = op in ELEMENT_INPUTS
    per_element = is_input or (op != "sum" and any(arg.per_element for arg in args))
    made = Node(op, args, value, depth, per_element, is_input or any(arg.reads_tensors for arg in args))
    return _nodes.setdefault((op, args, repr(value)), made)


def as_node(operand: Node | float) -> Node:
    return operand if isinstance(operand, Node) else node("constant", value=float(operand))


def truth(x: Node) -> Node:
    return x if x.op in COMPARISONS else node("ne", x, 0)


def select(condition: Node, x: Node | float, y: Node | float) -> Node:
    x, y = as_node(x), as_node(y)
    return x if x is y else node("select", truth(condition), x, y)


def merge_branches(condition: Node, if_true: Iterable[Node], if_false: Iterable[Node]) -> list[Node]:
    """Selects between the results of an `if`, as early as they differ, so that what follows runs once."""

    @functools.cache
    def merge(x: Node, y: Node) -> Node:
        # A number that is merged with elements would be computed in float32.
        is_alike = x.op == y.op and x.per_element == y.per_element and x.reads_tensors and y.reads_tensors
        if x is y or not is_alike or not x.args:
            return select(condition, x, y)
        args = list(map(merge, x.args, y.args))
        return select(*args) if x.op == "select" else node(x.op, *args)

    return list(map(merge, if_true, if_false))


def times(factor: Node, x: Node) -> Node:
    """`factor * x`, with the factor inside one of x's own if it has any, which saves a rounding."""
    return _into_factor(factor, x) or factor * x


def _into_factor(factor: Node, x: Node) -> Node | None:
    if x.op not in ("mul", "div", "neg") or (x.op == "mul" and not x.per_element):
        return None if x.per_element else factor * x
    positions = range(2 if x.op == "mul" else 1)
    position = min(positions, key=lambda i: (x.args[i].per_element, i))
    inner = _into_factor(factor, x.args[position])
    return inner and node(x.op, *x.args[:position], inner, *x.args[position + 1 :])


def in_order(results: Iterable[Node], expands: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """The results and what they are computed from, each after its arguments. It stops at nodes that `expands`
    turns down."""
    found: dict[Node, None] = {}

    def visit(x: Node) -> None:
        if x not in found:
            for arg in x.args if expands(x) else ():
                visit(arg)
            found[x] = None

    for result in results:
        visit(result)
    return list(found)
