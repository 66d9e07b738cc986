"""Runs a rule's function on traced values, once for each way through its `if`s on the options and t."""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from schuss._rules.signature import DeclaredState, Option, Signature
from schuss._tracer import values
from schuss._tracer.nodes import Node, merge_branches, node, select
from schuss._tracer.operations import MATH
from schuss._tracer.values import Traced, to_node

MAX_BRANCHES = 256

_PACKAGE = Path(__file__).parents[1]


class Formula(NamedTuple):
    direction: Node
    state: list[Node]  # the new value of each


class _TensorsOfNumbers(TorchFunctionMode):
    """`torch.tensor(eps)` does not look for `__torch_function__` in its argument."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Traced):
            return values.call(func.__name__, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@contextmanager
def _traced_math(function: Callable[..., Any]) -> Iterator[None]:
    """`math`, `float` and the tests of a type know no traced values. As in torch.fx, they are replaced."""
    replacements = {id(getattr(math, n)): values.with_traced_numbers(n, getattr(math, n)) for n in MATH}
    replacements[id(torch.is_tensor)] = lambda value: values.is_instance(value, torch.Tensor)
    own = function.__globals__
    with ExitStack() as undo:
        for namespace in (vars(math), vars(torch), own):
            for name, value in list(namespace.items()):
                if id(value) in replacements:
                    namespace[name] = replacements[id(value)]
                    undo.callback(namespace.__setitem__, name, value)
        for cell in function.__closure__ or ():
            if cell != type(cell)() and id(cell.cell_contents) in replacements:
                undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = replacements[id(cell.cell_contents)]
        for name, traced in {"float": values.TracedFloat, "isinstance": values.is_instance}.items():
            if name not in own:
                own[name] = traced
                undo.callback(own.pop, name)
        yield


def first_numbers(options: tuple[Option, ...]) -> dict[str, int]:
    """Where each option starts among the numbers that the engine passes."""
    positions, position = {}, 0
    for option in options:
        positions[option.name] = position
        position += len(option.default) if isinstance(option.default, tuple | list) else 1
    return positions


def _option_value(option: Option, position: int) -> Any:
    """None, flags and choices are passed as themselves, each in a run of its own."""
    number = Traced(node("option", value=position))
    if option.takes_none and number != number:
        return None
    if option.choices:
        return next((c for i, c in enumerate(option.choices[:-1]) if number == i), option.choices[-1])
    if isinstance(option.default, bool):
        return bool(number)
    if isinstance(option.default, tuple | list):
        return tuple(Traced(node("option", value=position + i)) for i in range(len(option.default)))
    return number


def _run_once(function: Callable[..., Any], signature: Signature) -> list[Node]:
    step, weight = node("step"), node("weight")
    fields = {}
    for position, (name, kind) in enumerate(signature.fields.items()):
        stored = node("state", value=position)
        start = select(node("eq", step, 1), weight, stored) if kind == "weight" else stored
        fields[name] = Traced(start, is_tensor=True, has_shape=True)
    positions = first_numbers(signature.options)
    options = {option.name: _option_value(option, positions[option.name]) for option in signature.options}
    options |= {name: Traced(node(name)) for name in signature.engine_options}
    g = Traced(node("grad"), is_tensor=True, has_shape=True)
    p = Traced(weight, is_tensor=True, has_shape=True, is_weight=True)
    state = DeclaredState(fields)
    direction = function(g, p, state, Traced(step), **options)
    if direction is None or isinstance(direction, tuple):
        raise ValueError(
            "the function must return one direction u. The engine subtracts lr * u from the weight."
        )
    return [to_node(direction), *(to_node(getattr(state, name)) for name in fields)]


def _run_all(function: Callable[..., Any], signature: Signature) -> list[Node]:
    branches = 0

    def run(decided: Mapping[Node, bool]) -> list[Node]:
        nonlocal branches
        values.decisions.set(decided)
        try:
            return _run_once(function, signature)
        except values.Undecided as undecided:
            condition, branches = undecided.condition, branches + 1
            if branches >= MAX_BRANCHES:
                raise ValueError(
                    f"its flags and 'if's give more than {MAX_BRANCHES} ways through the function. Write a "
                    "loop over t as a formula, and make some of the flags constants."
                ) from None
        return merge_branches(
            condition, run({**decided, condition: True}), run({**decided, condition: False})
        )

    return run({})


def _explain(error: Exception, signature: Signature) -> ValueError:
    place, line = signature.locate(error)
    message = str(error)
    if not Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(_PACKAGE):
        message = (
            f"tracing raised {type(error).__name__}: {error}\nEvery branch is traced, for any value of the "
            "options, and a compiled rule cannot raise. Check options outside the function."
        )
    return ValueError(f"{place}: in the rule '{signature.name}', {message}\n    {line}".rstrip())


def trace(function: Callable[..., Any], signature: Signature) -> Formula:
    try:
        with _traced_math(inspect.unwrap(function)), _TensorsOfNumbers():
            results = _run_all(function, signature)
            if results != _run_all(function, signature):
                raise ValueError(
                    "two calls give different formulas, but a rule is compiled from one. Leave out random "
                    "numbers, and keep what changes in the state or in an option."
                )
    except Exception as error:
        raise _explain(error, signature) from None
    return Formula(results[0], results[1:])
