"""`@schuss.matrix_rule`, and the call of such a function on one matrix."""

import contextvars
import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from numbers import Real
from types import CodeType
from typing import Any, overload

import torch
from torch import Tensor

from schuss import _engine
from schuss._rules.signature import DeclaredState, Function, Signature, about_rule, read_signature

_finds_shapes = contextvars.ContextVar("finds_shapes", default=False)


@overload
def matrix_rule(function: Function, /) -> Function: ...
@overload
def matrix_rule(**state: str) -> Callable[[Function], Function]: ...
def matrix_rule(function: Any = None, /, **state: str) -> Any:
    """Registers a torch function `(g, p, s, t, *, options...)` of a whole matrix as a rule, under its name.

    The function returns a direction `u`, and the engine does `p <- p (1 - lr weight_decay) - lr u`. `g` is
    the unscaled, clipped gradient and `p` the master weight, both in float32, `s` is the state and `t` the
    step, from 1. It runs as it is written, once a step for each matrix, on the rank that owns the matrix.

    Args:
        **state: The kind of each attribute of `s`: "signed" or "nonnegative", which start at zero, or
            "weight", which starts as the weight and is never narrowed. The function may give it any shape.
    """

    def register(function: Function) -> Function:
        signature = read_signature(function, state)
        reads_weight = "weight" in state.values() or _reads_second_argument(function)
        with about_rule(function):
            _engine.register_matrix_rule(signature.describe(repr(_formula(function, set()))), reads_weight)
        registered[signature.name] = MatrixFunction(function, signature, _engine.rule_digest(signature.name))
        return function

    return register if function is None else register(function)


def _reads_second_argument(function: Callable[..., Any]) -> bool:
    """If not, the weight need not travel to the owner. A wrapper may do anything with its arguments."""
    code = function.__code__
    if hasattr(function, "__wrapped__") or not {"locals", "vars", "eval"}.isdisjoint(code.co_names):
        return True
    operands = (step.argval for step in dis.get_instructions(code))
    return any(code.co_varnames[1] in (x if isinstance(x, tuple) else (x,)) for x in operands)


def _formula(value: Any, seen: set[int]) -> Any:
    """What a function does, whatever file it is in: its bytecode, and the numbers and the functions of its
    own module that it refers to."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_formula(constant, seen) for constant in value.co_consts]
    if isinstance(value, frozenset):  # whose order differs between processes
        return sorted(map(repr, value))
    if not inspect.isfunction(value):
        return repr(value)
    if id(value) in seen:
        return None
    seen.add(id(value))
    function = inspect.unwrap(value)
    outer = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # for a variable that is yet to be assigned
            outer.append(cell.cell_contents)
    known = (
        x for x in outer if _is_numbers(x) or (inspect.isfunction(x) and x.__module__ == value.__module__)
    )
    return [_formula(x, seen) for x in (function.__code__, *known)]


def _global_names(code: CodeType) -> Iterator[str]:
    """Unlike `co_names`, these leave out attributes: `s.rank` does not read a script's `rank`."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, CodeType) else ()


def _is_numbers(value: Any) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, tuple) else isinstance(value, Real)


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """So that replicas draw the same numbers, a resumed run repeats, and the model's own draws stay."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    before = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, before, strict=True):
            generator.set_state(state)


@dataclass(frozen=True)
class MatrixFunction:
    function: Callable[..., Any]
    signature: Signature
    digest: str

    def keywords(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The options that it takes, from a group or from the engine."""
        defaults = {option.name: option.default for option in self.signature.options}
        given = {
            key: values.get(key, default)
            for key, default in (defaults | self.signature.engine_options).items()
        }
        return {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}

    def __call__(
        self,
        g: Tensor,
        p: Tensor | None,
        state: Mapping[str, Tensor],
        t: int,
        keywords: Mapping[str, Any],
        seed: int,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The direction and the new state. The function may write to all these tensors, or keep them."""
        values = dict(state)
        for name, kind in self.signature.fields.items():
            if name not in values:
                values[name] = p.clone() if kind == "weight" and p is not None else torch.zeros_like(g)
        s = DeclaredState(values)
        with (
            torch.no_grad(),
            torch.autocast("cuda" if g.is_cuda else "cpu", enabled=False),
            _seeded(g.device, seed),
        ):
            u = self.function(g, torch.empty_like(g, device="meta") if p is None else p, s, t, **keywords)
        if not isinstance(u, Tensor) or not u.is_floating_point() or u.shape != g.shape:
            found = f"{u.dtype} of shape {tuple(u.shape)}" if isinstance(u, Tensor) else type(u).__name__
            raise TypeError(
                f"it returns {found}. Return a floating-point direction of shape {tuple(g.shape)}."
            )
        return u, {name: _as_state(getattr(s, name), g.device) for name in self.signature.fields}

    def trial_step(
        self,
        shape: tuple[int, int],
        options: Mapping[str, Any],
        device: torch.device,
        state: Mapping[str, Tensor] | None = None,
        t: int = 1,
    ) -> dict[str, Tensor]:
        """The state that a step on a random matrix leaves."""
        with _seeded(device, 0):
            g, p = (torch.randn(shape, dtype=torch.float32, device=device) for _ in range(2))
        try:
            return self(g, p, state or {}, t, self.keywords(options), 0)[1]
        except Exception as error:
            raise self.explained(error, f"a random matrix of shape {shape}") from error

    def first_shapes(
        self, shape: tuple[int, int], options: Mapping[str, Any], device: torch.device
    ) -> list[torch.Size]:
        """Of the state after a first step. Only a function that needs values is run on `device`."""
        try:
            state = self.trial_step(shape, options, torch.device("meta"))
        except Exception:
            state = self.trial_step(shape, options, device)
        return [entry.shape for entry in state.values()]

    def explained(self, error: Exception, subject: str) -> Exception:
        """An error of the same type, if that can be made, which says where in the user's file it arose."""
        where, _ = self.signature.locate(error)
        message = f"{where}: the rule '{self.signature.name}' failed on {subject}: {error}"
        with suppress(Exception):
            return type(error)(message)
        return RuntimeError(message)


registered: dict[str, MatrixFunction] = {}


def function_of(group: Mapping[str, Any], rule: str) -> MatrixFunction | None:
    """None for any other kind of rule, which may also have taken the name since."""
    name = str(group.get("rule", rule)).lower()
    found = registered.get(name)
    return found if found and found.digest == _engine.rule_digest(name) else None


def _as_state(value: Tensor | float, device: torch.device) -> Tensor:
    """16-bit floats are widened, since in a state dict they stand for a narrow `state_dtype`."""
    if not isinstance(value, Tensor):
        dtype = torch.int64 if isinstance(value, int) else torch.float32
        return torch.tensor(value, dtype=dtype, device=device)
    is_narrow = value.is_floating_point() and value.element_size() < 4
    return value.detach().to(device, torch.float32 if is_narrow else value.dtype)


@contextmanager
def finding_shapes(*, enabled: bool = True) -> Iterator[None]:
    """In this block the engine's account of the state has the shapes that the functions give it."""
    token = _finds_shapes.set(enabled)
    try:
        yield
    finally:
        _finds_shapes.reset(token)


def state_shapes(rule: str, rows: int, columns: int, options: Mapping[str, Any]) -> list[torch.Size]:
    """The bindings call this. With no shapes, the engine takes the matrix's."""
    function = registered[rule]
    if not _finds_shapes.get() or not function.signature.fields:
        return []
    return function.first_shapes((rows, columns), options, torch.device("cpu"))
