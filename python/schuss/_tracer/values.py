"""What a rule's function computes with while it is traced."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NoReturn

import torch

from schuss._tracer.nodes import Node, as_node, node, truth
from schuss._tracer.operations import MATH, ONE, POINTWISE, REDUCTIONS, SYNONYMS, TESTS, Operation

# How each `if` on the options and t goes in this run of the function.
decisions: ContextVar[Mapping[Node, bool]] = ContextVar("decisions")

_SUPPORTED = (
    "A rule may use arithmetic, comparisons, where, abs, sign, sqrt, rsqrt, square, clamp, minimum, "
    "maximum, lerp, exp, log, tanh, atan2 and powers, and sum, mean and norm over the whole tensor. For "
    "anything else, use @schuss.matrix_rule."
)
_FLAGS = ("keepdim", "unbiased", "inplace")
_CONVERSIONS = ("float", "to", "type", "type_as", "detach", "contiguous", "tensor", "as_tensor")


class Undecided(BaseException):
    """The function has come to an `if` that `decisions` lacks."""

    def __init__(self, condition: Node) -> None:
        self.condition = condition


def _refuse(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise ValueError(message)

    return refuse


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *others: call(name, (*others, self) if reflected else (self, *others), {})


def _bitwise(name: str) -> Callable[..., Any]:
    """`&`, `|`, `^` and `~` mean `name` only for bools, and `~` only for a tensor of them."""

    def operator(*operands: Any) -> Traced:
        if not any(map(_is_tensor, operands)) and (len(operands) == 1 or not all(map(_is_bool, operands))):
            raise ValueError(
                "& | ^ and ~ work on masks, and not on the bits of a number. Write 'and', 'or' and 'not', "
                "or t % 2."
            )
        return call(name, operands, {})

    return operator


def _augmented(name: str) -> Callable[..., Any]:
    """`x += y` changes a tensor in place, but makes a new number."""
    return lambda self, other: call(name + "_" * self.is_tensor, (self, other), {})


@dataclass(eq=False, repr=False)
class Traced:
    """A tensor, or a Python number that depends on the options or t. In-place operations replace its node."""

    node: Node
    is_tensor: bool = False
    has_shape: bool = False  # the parameter's, or else none
    is_bool: bool = False
    is_weight: bool = False

    dtype = torch.float32
    device = torch.device("cpu")
    __array_ufunc__ = None  # NumPy's numbers then leave their operators to ours.

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", reflected=True), _augmented("add")
    __sub__, __rsub__, __isub__ = _operator("sub"), _operator("sub", reflected=True), _augmented("sub")
    __mul__, __rmul__, __imul__ = _operator("mul"), _operator("mul", reflected=True), _augmented("mul")
    __pow__, __rpow__, __ipow__ = _operator("pow"), _operator("pow", reflected=True), _augmented("pow")
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __itruediv__ = _augmented("div")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __neg__, __pos__, __abs__ = _operator("neg"), _operator("clone"), _operator("abs")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __and__ = __rand__ = _bitwise("logical_and")
    __or__ = __ror__ = _bitwise("logical_or")
    __xor__ = __rxor__ = _bitwise("logical_xor")
    __invert__ = _bitwise("logical_not")
    __matmul__ = __rmatmul__ = _refuse(f"'@' is not supported. {_SUPPORTED}")
    __getitem__ = __setitem__ = __iter__ = __len__ = _refuse(
        "a rule sees one element at a time, so a tensor cannot be indexed. To choose elements, write "
        "torch.where(condition, a, b)."
    )
    __float__ = __int__ = __index__ = __round__ = __hash__ = _refuse(
        "this needs a Python number, but the value changes from step to step. Keep it as it is, or pass it "
        "to a torch function or to one written as math.sqrt(x) is. Make a loop's count a constant."
    )

    def __bool__(self) -> bool:
        if self.node.reads_tensors:
            raise ValueError(
                "'if', 'and', 'or', min() and max() cannot decide by a tensor. Write "
                "torch.where(condition, a, b), & and |, or x.clamp(min=..., max=...)."
            )
        condition = truth(self.node)
        if condition not in decisions.get():
            raise Undecided(condition)
        return decisions.get()[condition]

    def __repr__(self) -> str:
        return "<traced tensor>" if self.is_tensor else "<traced number>"

    @property
    def data(self) -> Traced:
        return self

    @property
    def ndim(self) -> Traced | int:
        return Traced(node("dimensions")) if self.has_shape else 0

    def dim(self) -> Traced | int:
        return self.ndim

    def numel(self) -> Traced | int:
        return Traced(node("elements")) if self.has_shape else 1

    def where(self, condition: Any, other: Any) -> Any:
        return call("where", (condition, self, other), {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'{name}' is not supported.")
        if name in ("shape", "size"):
            raise ValueError(
                f"'{name}' is not known to a pointwise rule, but ndim and numel() are. Give such tensors a "
                "group with options of their own, or use @schuss.matrix_rule."
            )
        if name == "item":
            raise ValueError("'item' would make the host wait. Leave it out, and go on with the tensor.")
        _operation_named(name)
        return lambda *args, **kwargs: call(name, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.where:  # whose condition comes second
            return cls.where(*args, **(kwargs or {}))
        return call(func.__name__, args, kwargs or {})


def _is_tensor(value: Any) -> bool:
    return value.is_tensor if isinstance(value, Traced) else isinstance(value, torch.Tensor)


def _is_bool(value: Any) -> bool:
    return value.is_bool if isinstance(value, Traced) else isinstance(value, bool)


def to_node(value: Any) -> Node:
    if isinstance(value, Traced):
        return value.node
    if isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return as_node(float(value))
    if isinstance(value, torch.Tensor):
        raise ValueError("a tensor from outside the rule cannot be compiled into it. Make it a state.")
    raise ValueError(f"a tensor or a number is needed, but the value is {value!r}.")


def _operation_named(name: str) -> str:
    plain = SYNONYMS.get(name.removesuffix("_"), name.removesuffix("_"))
    if plain not in POINTWISE and plain not in REDUCTIONS and plain not in _CONVERSIONS:
        raise ValueError(f"'{name}' is not supported. {_SUPPORTED}")
    return plain


_signature_of = functools.cache(inspect.signature)


def _run(name: str, operation: Operation, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Node:
    def convert(value: Any) -> Any:
        return value if isinstance(value, Node | str | None) else to_node(value)

    try:
        _signature_of(operation).bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"'{name}' is not supported with these arguments: {error}.") from None
    return operation(*map(convert, args), **{k: v if k in _FLAGS else convert(v) for k, v in kwargs.items()})


def _convert(name: str, value: Any, /, *targets: Any, copy: bool = False, **named: Any) -> Traced:
    dtypes = {getattr(target, "dtype", target) for target in (*targets, *named.values())}
    dtypes = {dtype for dtype in dtypes if isinstance(dtype, torch.dtype | type)}
    if dtypes - {torch.float32}:
        raise ValueError(
            f"'{name}' cannot change the precision, as a rule computes in float32. Leave it out; "
            "'state_dtype' chooses how the state is stored."
        )
    is_bool = value.is_bool and not dtypes and name != "float"
    if value.is_tensor and is_bool == value.is_bool and name != "tensor" and not copy:
        return value  # type: ignore[no-any-return]
    return Traced(value.node, True, value.has_shape, is_bool)


def _reduce(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    tensor = args[0] if args else kwargs.pop("input")
    is_norm = name in ("norm", "linalg_vector_norm")
    if kwargs.pop("dim", None) is not None or len(args) > 1 + is_norm or kwargs.pop("dtype", None):
        raise ValueError(
            f"'{name}' has to be over the whole tensor, without 'dim' or 'dtype'. For rows or columns, use "
            "@schuss.matrix_rule."
        )
    kwargs.pop("keepdim", None)  # One element broadcasts alike in any shape.
    count = node("elements") if tensor.has_shape else ONE
    return Traced(_run(name, REDUCTIONS[name], (tensor, count, *args[1:]), kwargs), is_tensor=True)


def _compute(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    if name in REDUCTIONS:
        return _reduce(name, args, kwargs)
    operands = [*args, *kwargs.values()]
    is_tensor = any(map(_is_tensor, operands))
    of_bools = is_tensor and all(map(_is_bool, operands))
    if of_bools and name == "add":
        name = "logical_or"
    is_bool = name in TESTS or (of_bools and name in ("mul", "where", "clone", "minimum", "maximum"))
    result = _run(name, POINTWISE[name], args, kwargs)
    return Traced(result, is_tensor, any(isinstance(x, Traced) and x.has_shape for x in operands), is_bool)


def call(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Traced:
    """Runs the torch function or method of this name."""
    plain, kwargs = _operation_named(name), dict(kwargs)
    if plain in _CONVERSIONS:
        return _convert(plain, *args, **kwargs)
    target = args[0] if name.endswith("_") or kwargs.get("inplace") else kwargs.pop("out", None)
    result = _compute(plain, args, kwargs)
    if target is None:
        return result
    if not isinstance(target, Traced) or target.is_weight:
        raise ValueError(
            "only the state and the rule's own values may change in place. Return a direction u, and the "
            "engine does p <- p (1 - lr weight_decay) - lr u."
        )
    target.node, target.has_shape = result.node, target.has_shape or result.has_shape
    return target


def with_traced_numbers(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function of `math` with this name, for traced numbers too."""

    def traced(*args: Any) -> Any:
        if not any(isinstance(arg, Traced) for arg in args):
            return function(*args)
        if any(isinstance(arg, Traced) and arg.has_shape for arg in args):
            raise ValueError(f"math.{name} takes a number, not a tensor. Write torch.{name}.")
        return Traced(_run(name, MATH[name], args, {}), is_bool=name in TESTS)

    return traced


class _FloatType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, float)


class TracedFloat(metaclass=_FloatType):
    """Takes the place of `float`, which may not return anything else."""

    def __new__(cls, value: Any = 0.0) -> Any:
        if isinstance(value, Traced) and not value.has_shape:
            return replace(value, is_tensor=False, is_bool=False)
        return float(value)


def is_instance(value: Any, kinds: Any) -> bool:
    """`isinstance`, with the answer for what a traced value stands for."""
    if not isinstance(value, Traced):
        return isinstance(value, kinds)
    samples = [torch.zeros(())] if value.is_tensor else [True] if value.is_bool else [1, 1.0]
    answers = {isinstance(sample, kinds) for sample in samples}
    if len(answers) > 1:
        raise ValueError(
            "a rule cannot tell an int from a float, as the engine passes both as doubles. Give each "
            "meaning an option of its own."
        )
    return answers.pop()
