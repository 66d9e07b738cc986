"""`@schuss.rule`."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, overload

from schuss import _engine
from schuss._rules.signature import Function, Option, Signature, about_rule, read_signature
from schuss._tracer.header import Header, write_header
from schuss._tracer.trace import trace

traced: weakref.WeakKeyDictionary[Callable[..., Any], tuple[Signature, Header]] = weakref.WeakKeyDictionary()


@overload
def rule(function: Function, /) -> Function: ...
@overload
def rule(**state: str) -> Callable[[Function], Function]: ...
def rule(function: Any = None, /, **state: str) -> Any:
    """Registers a torch function `(g, p, s, t, *, options...)` as a pointwise rule, under its own name.

    The function returns a direction `u`, and the engine does `p <- p (1 - lr weight_decay) - lr u`. `g` is
    the unscaled, clipped gradient, `p` the master weight, `s` the state and `t` the step, from 1. It is
    traced here, compiled at the first step, and can still be called on real tensors.

    Args:
        **state: The kind of each attribute of `s`: "signed" or "nonnegative", which start at zero, or
            "weight", which starts as the weight and stays in float32.
    """

    def register(function: Function) -> Function:
        signature = read_signature(function, state)
        signature = replace(signature, options=tuple(map(_with_choices, signature.options)))
        formula = trace(function, signature)
        with about_rule(function):
            header = write_header(formula, signature)
            _engine.register_traced_rule(signature.describe(header.text), *header)
        traced[function] = signature, header
        return function

    return register if function is None else register(function)


def _with_choices(option: Option) -> Option:
    """Text can take only the values that have been traced."""
    is_fixed = isinstance(option.default, str) and not option.choices
    return option._replace(choices=(option.default,)) if is_fixed else option
