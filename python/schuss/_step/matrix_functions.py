"""Runs users' matrix rules in a step, and keeps their state, whose shapes the engine cannot know."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from schuss import _engine
from schuss._checkpoint.formats import scale_name, write_field
from schuss._rules.user_matrix import MatrixFunction, function_of, registered

if TYPE_CHECKING:
    from schuss._distributed.collectives import Axis
    from schuss._step.driver import Group, StandIn, State, StepDriver


class Call(NamedTuple):
    """schuss::detail::MatrixCall. Its tensors do not own their memory."""

    rule: str
    count: int  # type: ignore[assignment]
    seed: int
    options: dict[str, Any]
    grads: list[Tensor]
    weights: list[Tensor]
    recode: Callable[[str, Tensor, list[Tensor], bool], None]


def _keys(function: MatrixFunction, part: int, parts: int) -> dict[str, str]:
    """Each state's key, for one block of `split_sizes`."""
    return {name: f"part{part}_{name}" if parts > 1 else name for name in function.signature.fields}


@functools.lru_cache(maxsize=4096)
def _specs(key: str, kind: str, shape: tuple[int, ...], state_dtype: str) -> list[_engine.StateSpec]:
    return _engine.user_state_specs(key, kind, shape, state_dtype)


def _stored_as(key: str, kind: str, shape: Sequence[int], group: Group) -> list[_engine.StateSpec]:
    """The tensors that hold a float32 state. State of any other type is kept as it is."""
    return _specs(key, kind, tuple(shape), str(group.get("state_dtype") or "fp32").lower())


def _zeros(specs: Iterable[_engine.StateSpec], device: torch.device) -> dict[str, Tensor]:
    return {
        spec.name: torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device=device) for spec in specs
    }


def _read(entries: Mapping[str, Any], key: str, call: Call, device: torch.device) -> Tensor:
    """A copy, so that a function that fails leaves the state as it was."""
    stored = [torch.as_tensor(entries[key], device=device).contiguous()]
    if stored[0].dtype == torch.uint8 and scale_name(key) in entries:
        stored.append(entries[scale_name(key)].to(device).contiguous())
    elif stored[0].dtype in (torch.bfloat16, torch.float16):
        return stored[0].float()
    else:
        return stored[0].clone()
    values = torch.empty(stored[0].shape, dtype=torch.float32, device=device)
    call.recode(key, values, stored, False)
    return values


def _written(key: str, kind: str, values: Tensor, call: Call, group: Group) -> dict[str, Tensor]:
    if (
        values.dtype != torch.float32
        or (specs := _stored_as(key, kind, values.shape, group))[0].dtype == "float32"
    ):
        return {key: values}
    stored = _zeros(specs, values.device)
    call.recode(key, values, list(stored.values()), True)
    return stored


def _own(matrix: Tensor) -> Tensor:
    return matrix.clone(memory_format=torch.contiguous_format)


def _stacked(name: str, states: list[Tensor]) -> Tensor:
    if len({(state.shape, state.dtype) for state in states}) > 1:
        raise ValueError(
            f"the state '{name}' differs in shape or type between the matrices of one parameter, which are "
            "stored as a stack. Give it the same for all."
        )
    return torch.stack(states) if len(states) > 1 else _own(states[0])


def _new_state(
    function: MatrixFunction, entries: Mapping[str, Any], group: Group, call: Call
) -> dict[str, Tensor]:
    """Runs the function on each matrix of a parameter, and leaves the changes in `call.grads`."""
    keywords, numbers = function.keywords(call.options), itertools.count()
    new: dict[str, Tensor] = {}
    for part, grads in enumerate(call.grads):
        keys = _keys(function, part, len(call.grads))
        places = list(itertools.product(*map(range, grads.shape[:2])))
        # Before the first step, the state is only room for a checkpoint to be read into.
        old = {
            name: _read(entries, key, call, grads.device)
            for name, key in keys.items()
            if key in entries and call.count > 1
        }
        results = []
        for number, place in enumerate(places):
            seed = zlib.crc32(repr((call.seed, call.count, next(numbers))).encode())
            weight = _own(call.weights[part][place]) if call.weights else None
            own = {name: stack[number] if len(places) > 1 else stack for name, stack in old.items()}
            direction, after = function(_own(grads[place]), weight, own, call.count, keywords, seed)
            grads[place].copy_(direction.detach()).neg_()
            results.append(after)
        for name, key in keys.items():
            values = _stacked(name, [after.pop(name) for after in results])
            new |= _written(key, function.signature.fields[name], values, call, group)
    return new


class MatrixFunctions:
    """A function that raises does so on its owner alone, in the middle of a step. So its parameter gets a
    change of zero and keeps its state, the step ends on all ranks, and then all of them raise."""

    def __init__(self) -> None:
        self._failures: dict[int, BaseException] = {}  # by the engine's id

    def run(self, number: int, entries: dict[str, Any], group: Group, name: str, call: Call) -> None:
        function = registered[call.rule]
        try:
            new = _new_state(function, entries, group, call)
        except BaseException as error:
            for grads in call.grads:
                grads.zero_()
            self._failures[number] = (
                function.explained(error, name) if isinstance(error, Exception) else error
            )
            _drop_our_frames(error)
            if self._failures[number] is not error:
                self._failures[number].__cause__ = error
            return
        for key in new:
            entries.pop(scale_name(key), None)
        entries.update(new)

    def raise_failures(self, groups: list[Group], state: State, axes: Sequence[Axis]) -> None:
        """`axes` are the ranks that share any such rule's matrices."""
        own, self._failures = self._failures, {}
        messages = {number: str(error) for number, error in own.items()}
        for axis in axes:
            if axis.gathered(torch.tensor([len(messages)], device="cpu")).any():
                messages = {
                    number: text for theirs in axis.exchange(messages) for number, text in theirs.items()
                }
        if not messages:
            return
        params = [param for group in groups for param in group["params"]]
        for count in (state[params[number]]["step"] for number in messages):
            if count == 1:  # A function sets its state up at the first step, so that has to come again.
                count.zero_()
        raise own[min(own)] if own else RuntimeError(f"on another rank, {messages[min(messages)]}")


def _drop_our_frames(error: BaseException) -> None:
    """A debugger or a report of local variables would read the engine's memory through them, once freed."""
    while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
        error.__traceback__ = error.__traceback__.tb_next


class _Stack(NamedTuple):
    """A parameter's matrices in one block of `split_sizes`."""

    keys: dict[str, str]
    matrices: int
    shape: tuple[int, int]


def _stacks(function: MatrixFunction, stand_in: StandIn) -> list[_Stack]:
    shapes = _engine.matrix_stacks(stand_in.group, stand_in.driver.rule, stand_in.param.shape)
    return [
        _Stack(_keys(function, part, len(shapes)), outer * inner, (rows, columns))
        for part, (outer, inner, rows, columns) in enumerate(shapes)
    ]


def allocate(driver: StepDriver) -> None:
    """Completes new state with zeros in the shapes that a first step leaves, for torch to load into."""
    for group in driver.groups:
        if (function := function_of(group, driver.rule)) and function.signature.fields:
            for param in (
                p for p in group["params"] if p in driver.state and not driver.state[p].get("step")
            ):
                _allocate(function, driver.stand_in(param, None, group, "a parameter"))


def _allocate(function: MatrixFunction, stand_in: StandIn) -> None:
    if not stand_in.is_owner:
        return
    group, entries, device = stand_in.group, stand_in.driver.state[stand_in.param], stand_in.weight.device
    for keys, matrices, matrix in _stacks(function, stand_in):
        for key in keys.values():
            entries.pop(scale_name(key), None)
        for name, first in function.trial_step(matrix, group, device).items():
            shape = (matrices, *first.shape) if matrices > 1 else first.shape
            if first.dtype == torch.float32:
                entries.update(
                    _zeros(_stored_as(keys[name], function.signature.fields[name], shape, group), device)
                )
            else:
                entries[keys[name]] = first.new_zeros(shape)


def specs_for(stand_in: StandIn, saved: Mapping[str, Any]) -> list[_engine.StateSpec]:
    """The parameter's state, with that of a user's matrix rule in the shapes that were saved. What was saved
    in another type than float32 or a narrow format has no spec, and so is loaded as it is."""
    function = function_of(stand_in.group, stand_in.driver.rule)
    if function is None:
        return stand_in.specs()
    fields = function.signature.fields
    kinds = {key: fields[name] for stack in _stacks(function, stand_in) for name, key in stack.keys.items()}
    specs = []
    for spec in stand_in.specs():
        entry = saved.get(spec.name)
        if spec.owned and spec.extent == "block":
            continue
        if not spec.owned or not isinstance(entry, Tensor):
            specs.append(spec)
        elif entry.dtype in (torch.float32, torch.bfloat16, torch.float16) or scale_name(spec.name) in saved:
            specs += _stored_as(spec.name, kinds[spec.name], entry.shape, stand_in.group)
    return specs


class SavedStateCheck:
    """Refuses, for one load, saved state that a user's matrix rule could not go on from.

    A function may give its state any shape at any step. So shapes that a first step would not leave are
    refused only if the next step fails on them too.
    """

    def __init__(self) -> None:
        self._first_shapes: dict[object, list[torch.Size] | None] = {}  # by the group and the matrix's shape

    def __call__(self, stand_in: StandIn, saved: Mapping[str, Any], step: int, name: str) -> None:
        function = function_of(stand_in.group, stand_in.driver.rule)
        if function is None or not function.signature.fields or not step or not stand_in.is_owner:
            return
        for stack in _stacks(function, stand_in):
            shapes = {key: _saved_shape(saved, key, stack.matrices, name) for key in stack.keys.values()}
            first = self._first(function, stand_in, stack.shape)
            if first is None or first == list(shapes.values()):
                continue
            device = stand_in.weight.device
            state = {
                field: _first_matrix(function, saved, key, stack).to(device)
                for field, key in stack.keys.items()
            }
            try:
                function.trial_step(stack.shape, stand_in.group, device, state, step + 1)
            except Exception as error:
                found = ", and ".join(
                    f"'{key}' has the shape {tuple(shape)} where a first step leaves {tuple(wanted)}"
                    for (key, shape), wanted in zip(shapes.items(), first, strict=True)
                    if shape != wanted
                )
                raise ValueError(
                    f"the saved state of {name} does not fit its rule: {found}. Check that the model, the "
                    f"order of its parameters and the function are the same.\n{error}"
                ) from error

    def _first(
        self, function: MatrixFunction, stand_in: StandIn, shape: tuple[int, int]
    ) -> list[torch.Size] | None:
        """None for a function that fails on a random matrix, which says nothing of the checkpoint."""
        key = id(stand_in.group), shape
        if key not in self._first_shapes:
            self._first_shapes[key] = None
            with suppress(Exception):
                self._first_shapes[key] = function.first_shapes(shape, stand_in.group, stand_in.weight.device)
        return self._first_shapes[key]


def _saved_shape(saved: Mapping[str, Any], key: str, matrices: int, name: str) -> torch.Size:
    """For each matrix of a stack."""
    if key not in saved:
        raise ValueError(f"the saved state of {name} lacks '{key}'. Load it into the rule that saved it.")
    shape: torch.Size = saved[key].shape
    if matrices > 1 and shape[:1] != (matrices,):
        raise ValueError(
            f"the saved '{key}' of {name} has the shape {tuple(shape)}, but must be a stack of {matrices}, "
            "one for each matrix. Check that the model and the order of its parameters are the same."
        )
    return shape[1:] if matrices > 1 else shape


def _first_matrix(function: MatrixFunction, saved: Mapping[str, Any], key: str, stack: _Stack) -> Tensor:
    """A copy of its saved state, as the function would get it."""
    stored = [saved[k][0] if stack.matrices > 1 else saved[k] for k in (key, scale_name(key)) if k in saved]
    is_narrow = len(stored) > 1 or stored[0].dtype in (torch.bfloat16, torch.float16)
    values = torch.empty_like(stored[0], dtype=torch.float32 if is_narrow else None)
    write_field(function.signature.name, key, stored, [values])
    return values
