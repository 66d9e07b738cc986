"""What the function of a user's rule declares: its name, its state and its options."""

import hashlib
import inspect
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeVar

from torch.overrides import is_tensor_like

Function = TypeVar("Function", bound=Callable[..., Any])

KINDS = ("signed", "nonnegative", "weight")

# A function may take these too. That sets their defaults, and gives it each step's values.
ENGINE_OPTIONS = {"lr": 1e-3, "weight_decay": 0.0}


class Option(NamedTuple):
    name: str
    default: Any
    takes_none: bool  # as its default or its annotation says
    choices: tuple[Any, ...]  # from a `Literal` annotation


@dataclass(frozen=True)
class Signature:
    name: str
    origin: str  # "file:line"
    fields: dict[str, str]  # each state's kind
    options: tuple[Option, ...]
    engine_options: dict[str, float]  # those that the function takes

    def describe(self, formula: str) -> tuple[Any, ...]:
        """The members of the engine's `UserRule`. `formula` is any text that changes when the rule does."""
        rates = (ENGINE_OPTIONS | self.engine_options).values()
        declared = (*rates, list(self.fields.items()), [tuple(option) for option in self.options])
        digest = hashlib.sha256(repr((declared, formula)).encode()).hexdigest()[:16]
        return self.name, self.origin, digest, *declared

    def locate(self, error: Exception) -> tuple[str, str]:
        """The last line of the function's file that the error came through, as "file:line" and as text."""
        file = self.origin.rpartition(":")[0]
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        return (f"{file}:{own[-1].lineno}", own[-1].line or "") if own else (self.origin, "")


class DeclaredState:
    """The argument `s`, which has the declared attributes and no others."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the state '{name}' is not declared. Add {name}=\"signed\" to the decorator.")

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name)
        if not is_tensor_like(value) and not isinstance(value, Real):
            raise TypeError(f"the state '{name}' is set to a {type(value).__name__}. Give it a tensor.")
        vars(self)[name] = value


@contextmanager
def about_rule(function: Callable[..., Any]) -> Iterator[None]:
    """Puts the function's file, line and name before an error's message."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{_origin(function)}: in the rule '{function.__name__}', {error}") from None


def read_signature(function: Callable[..., Any], kinds: Mapping[str, str]) -> Signature:
    if not inspect.isfunction(function):
        raise TypeError(f"a rule is a function of (g, p, s, t), but this is a {type(function).__name__}.")
    with about_rule(function):
        if not function.__name__.isidentifier():
            raise ValueError("the function has no name for recipes to use. Define it with 'def'.")
        for field, kind in kinds.items():
            if not isinstance(kind, str) or kind not in KINDS:
                raise ValueError(f"the state '{field}' has the kind {kind!r}. Choose one of {KINDS}.")
        parameters = list(inspect.signature(function).parameters.values())
        if len(parameters) < 4 or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters[:4]):
            raise ValueError(
                "the first four arguments must be (g, p, s, t): gradient, weight, state and step."
            )
        options = [_read_option(function, parameter) for parameter in parameters[4:]]
        engine_options = {option.name: option.default for option in options if option.name in ENGINE_OPTIONS}
        for name, default in engine_options.items():
            if not isinstance(default, Real):
                raise ValueError(f"the default of '{name}' is {default!r}. Make it a number.")
        own = tuple(option for option in options if option.name not in ENGINE_OPTIONS)
        return Signature(function.__name__.lower(), _origin(function), dict(kinds), own, engine_options)


def _origin(function: Callable[..., Any]) -> str:
    code = inspect.unwrap(function).__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def _read_option(function: Callable[..., Any], parameter: inspect.Parameter) -> Option:
    name, default = parameter.name, parameter.default
    if default is parameter.empty or parameter.kind is parameter.POSITIONAL_ONLY:
        raise ValueError(f"'{name}' is not a keyword with a default. Write each option as in '*, eps=1e-8'.")
    is_numbers = isinstance(default, tuple | list) and all(isinstance(item, Real) for item in default)
    if not is_numbers and not isinstance(default, Real | str | None):
        raise ValueError(
            f"the default of '{name}' is a {type(default).__name__}, which a recipe cannot hold. Make it a "
            "number, a tuple of numbers, a bool, a string or None."
        )
    alternatives = _alternatives(function, parameter)
    literals = (typing.get_args(hint) for hint in alternatives if typing.get_origin(hint) is Literal)
    choices = tuple(choice for literal in literals for choice in literal)
    return Option(name, default, default is None or type(None) in alternatives, choices)


def _alternatives(function: Callable[..., Any], parameter: inspect.Parameter) -> tuple[Any, ...]:
    """The members of its annotation's union."""
    if parameter.annotation is parameter.empty:
        return ()
    annotated = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    hint = typing.get_type_hints(annotated, inspect.unwrap(function).__globals__)[parameter.name]
    return (hint,) if typing.get_origin(hint) is Literal else typing.get_args(hint)
