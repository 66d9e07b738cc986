"""Who is asking for a state dict.

`state_dict()` takes no arguments and must not wait for other ranks, since a program may call it on one. Yet
some hosts write only the first rank's answer, and torch gathers nothing but DTensors. Neither tells the
optimizer, so the call stack is the only way to know that a rank's own part would be taken for the whole.
"""

import inspect
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class Purpose(Enum):
    UNKNOWN = auto()  # the user's own code, or a host that calls consolidate_state_dict
    OWN_PART = auto()
    FSDP1 = auto()  # which puts the ranks' answers together
    TORCH_GET = auto()
    TORCH_SET = auto()
    SAVED_BY_FIRST_RANK = auto()  # every rank should ask, but only the first one's answer is written
    ASKED_BY_FIRST_RANK = auto()  # the other ranks are elsewhere, and cannot send their parts


# By package and function. The innermost call counts.
_PURPOSES = {
    ("schuss", "full_state_dict"): Purpose.OWN_PART,
    ("schuss", "plain_state_dict"): Purpose.OWN_PART,
    ("schuss", "consolidate_state_dict"): Purpose.OWN_PART,
    ("schuss", "load_state_dict"): Purpose.OWN_PART,  # from a hook
    ("schuss", "save_checkpoint"): Purpose.OWN_PART,
    ("torch", "optim_state_dict"): Purpose.FSDP1,
    ("torch", "full_optim_state_dict"): Purpose.FSDP1,
    ("torch", "sharded_optim_state_dict"): Purpose.FSDP1,
    ("torch", "get_optimizer_state_dict"): Purpose.TORCH_GET,
    ("torch", "get_state_dict"): Purpose.TORCH_GET,
    ("torch", "_load_optim_state_dict"): Purpose.TORCH_SET,  # which asks only for a full load
    ("accelerate", "save_accelerator_state"): Purpose.SAVED_BY_FIRST_RANK,
    ("accelerate", "save_custom_state"): Purpose.SAVED_BY_FIRST_RANK,
    ("transformers", "_save_optimizer_and_scheduler"): Purpose.ASKED_BY_FIRST_RANK,
    ("deepspeed", "save_checkpoint"): Purpose.ASKED_BY_FIRST_RANK,
}
_FUNCTIONS = {function for _, function in _PURPOSES}


@dataclass(frozen=True)
class Caller:
    purpose: Purpose
    package: str = ""
    variables: Mapping[str, Any] = field(default_factory=dict)  # of that function


def find_caller() -> Caller:
    for package, function, variables in _calls(_FUNCTIONS):
        if purpose := _PURPOSES.get((package, function)):
            return Caller(purpose, package, variables)
    return Caller(Purpose.UNKNOWN)


def variables_of(package: str, function: str) -> Mapping[str, Any]:
    """Those of the innermost call of that function. Empty, if it is not running."""
    return next((variables for own, _, variables in _calls({function}) if own == package), {})


def _calls(functions: Container[str]) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """The package, name and variables of each of these on the stack, from the innermost out."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in functions:
            yield str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name, frame.f_locals
        frame = frame.f_back
