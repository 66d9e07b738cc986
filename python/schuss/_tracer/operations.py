"""torch's operations, under their names and with their arguments, as nodes. Numbers arrive as nodes too."""

import math
from collections.abc import Callable
from functools import partial

from schuss._tracer.nodes import Node, as_node, node, select, truth

Operation = Callable[..., Node]

ONE = as_node(1)
TWO = as_node(2)


def _unary(op: str) -> Operation:
    return lambda input: node(op, input)


def _binary(op: str) -> Operation:
    return lambda input, other: node(op, input, other)


def _scaled(x: Node, factor: Node) -> Node:
    return x if factor is ONE else factor * x


def _power(input: Node, exponent: Node) -> Node:
    number = exponent.value if exponent.op == "constant" else math.nan
    if number in (-0.5, -1, -2):
        return ONE / _power(input, as_node(-number))
    if number == 0.5:
        return node("sqrt", input)
    if number in (1, 2, 3, 4):
        return math.prod([input] * (int(number) - 1), start=input)
    return node("pow", input, exponent)


def _clamp(input: Node, min: Node | None = None, max: Node | None = None) -> Node:
    if min is not None:
        input = node("maximum", min, input)
    return input if max is None else node("minimum", max, input)


def _lerp(input: Node, end: Node, weight: Node) -> Node:
    """From the nearer end, as torch does, so that a weight of 1 gives `end` exactly."""
    is_near_start = node("lt", node("abs", weight), 0.5)
    return select(is_near_start, input, end) + select(is_near_start, weight, weight - 1) * (end - input)


def _extreme(op: str) -> Operation:
    def of_two(input: Node, other: Node | None = None) -> Node:
        if other is None:
            raise ValueError(
                f"the {op} over a tensor is not supported. A rule may take the tensor's sum, mean or norm."
            )
        return node(op, input, other)

    return of_two


def _modulo(input: Node, other: Node) -> Node:
    return input - other * _of_numbers("floor", input / other)


def _of_numbers(name: str, *args: Node) -> Node:
    if any(arg.per_element for arg in args):
        raise ValueError(f"'{name}' works on options and t, but not on a tensor's elements.")
    return node(name, *args)


def _logarithm(x: Node, base: Node | None = None) -> Node:
    return node("log", x) if base is None else node("log", x) / node("log", base)


_UNARY = ("abs", "neg", "sign", "sqrt", "exp", "expm1", "log", "log1p", "tanh")

# These give True and False.
TESTS: dict[str, Operation] = {
    **{op: _binary(op) for op in ("lt", "le", "eq", "ne")},
    "gt": lambda input, other: node("lt", other, input),
    "ge": lambda input, other: node("le", other, input),
    "logical_not": lambda input: node("eq", input, 0),
    "logical_and": lambda input, other: truth(input) * truth(other),
    "logical_or": lambda input, other: node("maximum", truth(input), truth(other)),
    "logical_xor": lambda input, other: node("ne", truth(input), truth(other)),
    "isnan": lambda input: node("ne", input, input),
    "isinf": lambda input: node("eq", node("abs", input), math.inf),
    "isfinite": lambda input: node("lt", node("abs", input), math.inf),
    "bool": lambda input: truth(input),
}

POINTWISE: dict[str, Operation] = {
    **TESTS,
    **{op: _unary(op) for op in _UNARY},
    **{op: _binary(op) for op in ("mul", "atan2", "minimum", "maximum")},
    "add": lambda input, other, *, alpha=ONE: input + _scaled(other, alpha),
    "sub": lambda input, other, *, alpha=ONE: input - _scaled(other, alpha),
    "div": lambda input, other: input / other,
    "addcmul": lambda input, tensor1, tensor2, *, value=ONE: input + _scaled(tensor1 * tensor2, value),
    "addcdiv": lambda input, tensor1, tensor2, *, value=ONE: input + _scaled(tensor1 / tensor2, value),
    "floor_divide": lambda input, other: _of_numbers("floor", input / other),
    "remainder": _modulo,
    "reciprocal": lambda input: ONE / input,
    "square": lambda input: input * input,
    "rsqrt": lambda input: ONE / node("sqrt", input),
    "pow": _power,
    "sigmoid": lambda input: ONE / (node("exp", node("neg", input)) + 1),
    "relu": lambda input, inplace=False: _clamp(input, as_node(0)),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "min": _extreme("minimum"),
    "max": _extreme("maximum"),
    "lerp": _lerp,
    "where": lambda condition, input, other: select(condition, input, other),
    "masked_fill": lambda input, mask, value: select(mask, value, input),
    "clone": lambda input: input,
    "copy": lambda input, src: src,
    "zeros_like": lambda input: as_node(0),
    "ones_like": lambda input: ONE,
    "full_like": lambda input, fill_value: fill_value,
}


def _sum(input: Node, count: Node) -> Node:
    return node("sum", input) if input.per_element else input * count


def _norm(input: Node, count: Node, p: Node | str | None = None) -> Node:
    order = TWO if p is None or p == "fro" else p
    # An option could become 0 or inf, for which this formula is wrong.
    if isinstance(order, str) or order.op != "constant" or not 0 < order.value < math.inf:
        raise ValueError(
            "a norm's order must be a positive finite constant, such as 1 or 2. To choose it with an option, "
            "annotate that as Literal[1, 2]."
        )
    total = _sum(_power(input if order is TWO else node("abs", input), order), count)
    return _power(total, as_node(1 / order.value))


def _vector_norm(input: Node, count: Node, ord: Node | None = None) -> Node:
    return _norm(input, count, ord)


def _variance(input: Node, count: Node, *, correction: Node = ONE, unbiased: bool = True) -> Node:
    deviation = input - _sum(input, count) / count
    return _sum(deviation * deviation, count) / (count - correction if unbiased else count)


# Over the whole tensor. Each is also given the number of its elements.
REDUCTIONS: dict[str, Operation] = {
    "sum": _sum,
    "mean": lambda input, count: _sum(input, count) / count,
    "norm": _norm,
    "linalg_norm": lambda input, count: _norm(input, count),
    "linalg_vector_norm": _vector_norm,
    "var": _variance,
    "std": lambda input, count, **options: node("sqrt", _variance(input, count, **options)),
}

SYNONYMS = {
    **{"absolute": "abs", "arctan2": "atan2", "clip": "clamp", "negative": "neg", "sgn": "sign"},
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{"zero": "zeros_like", "fill": "full_like"},  # as `zero_` and `fill_`
}

# C has these under the same names.
_MATH_IN_C = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "log2", "log10", "erf", "lgamma"),
    *("floor", "ceil", "trunc", "fmod", "hypot", "copysign"),
)

# The functions of Python's `math`.
MATH: dict[str, Operation] = {
    **{name: partial(_of_numbers, name) for name in _MATH_IN_C},
    **{name: POINTWISE[name] for name in ("sqrt", "exp", "expm1", "log1p", "tanh", "atan2", "pow")},
    **{name: TESTS[name] for name in ("isnan", "isinf", "isfinite")},
    "fabs": POINTWISE["abs"],
    "log": _logarithm,
}
