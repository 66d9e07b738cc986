"""Runs a step in the engine, with plain, contiguous stand-ins for parameters that it cannot read in place."""

import functools
import os
import weakref
from collections.abc import Iterable, MutableMapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from schuss import _engine
from schuss._checkpoint.formats import scale_name
from schuss._step import assigned_state, matrix_functions, shared_memory

if TYPE_CHECKING:
    from schuss._distributed.collectives import Axis
    from schuss._step.optimizer import Optimizer

Group = dict[str, Any]
State = MutableMapping[Tensor, dict[str, Any]]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MAX_DIMENSIONS = 8
_copyable_subclasses: set[type] = set()


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def check_plain(tensor: Tensor, what: str) -> None:
    """Refuses a tensor whose memory the engine could not use even through a copy."""
    if tensor.layout != torch.strided:
        raise ValueError(f"{what} is sparse. Make it dense; for an Embedding, pass sparse=False.")
    if tensor.dtype not in _FLOATS:
        raise ValueError(
            f"{what} is {dtype_name(tensor)}, but must be float32, bfloat16 or float16. Convert it."
        )
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{what} is on the device '{tensor.device}'. Move it to the CPU or a CUDA device.")
    if tensor.ndim > _MAX_DIMENSIONS:
        raise ValueError(f"{what} has {tensor.ndim} dimensions, but may have {_MAX_DIMENSIONS}. Merge some.")
    if not _engine.is_plain(tensor) and type(tensor) not in _copyable_subclasses:
        try:
            tensor.detach().clone().copy_(_plain_copy(tensor.detach()))
        except Exception as error:
            raise ValueError(
                f"{what} is a {type(tensor).__name__}, which copy_() cannot read or write. Unwrap it."
            ) from error
        _copyable_subclasses.add(type(tensor))


def _plain_copy(tensor: Tensor) -> Tensor:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy.copy_(tensor)
    return copy


def _is_freed(tensor: Tensor) -> bool:
    return _engine.is_plain(tensor) and not tensor.untyped_storage().nbytes()


def _readable(tensor: Tensor) -> Tensor:
    """The tensor's values in contiguous memory. A ZeroTensor has no memory at all."""
    if _engine.is_plain(tensor) and not tensor._is_zerotensor():
        return tensor.resolve_neg().contiguous()
    return _plain_copy(tensor)


def check_parameter(param: Tensor, grad: Tensor | None, name: str) -> None:
    check_plain(param, name)
    if grad is not None:
        check_plain(grad, f"the gradient of {name}")
    if not param.is_contiguous() and _is_freed(param):
        raise ValueError(f"{name} has no memory behind it. Materialise it before the step.")
    if not param.is_contiguous() and shared_memory.overlaps_itself(param):
        raise ValueError(f"{name} is an expanded view, or its elements share memory otherwise. Clone it.")


def owned_keys(specs: Iterable[_engine.StateSpec]) -> set[str]:
    """The names of what only a matrix's owner keeps, in any storage format."""
    return {key for spec in specs if spec.owned for key in (spec.name, scale_name(spec.name))}


class Ranks(Protocol):
    size: int

    def all_gather(self, own: Tensor, everyone: Tensor) -> None: ...


Parcel = tuple[int, Tensor, Tensor | None]  # a parameter's id, this rank's part, and on its owner the whole


class Courier(Protocol):
    """schuss::Courier."""

    size: int
    rank: int

    def gather(self, parcels: list[Parcel]) -> None: ...
    def scatter(self, parcels: list[Parcel]) -> None: ...


Shard = tuple[Sequence[int], Sequence[int], bool]  # the fields of schuss::Shard


class Placement(NamedTuple):
    """A parameter's fields of schuss::Parameter among many ranks."""

    shard: Shard | None
    sharded_over: int
    counted: bool
    courier: Courier | None
    owner: int
    placements: object  # of a DTensor whose local tensor is the shard, or else None


class StandIn:
    """One parameter for the length of one step. The bindings read its attributes.

    A tensor that is dense in another order of its dimensions, as under channels_last, is used where it lies
    if no state depends on rows. Anything else goes through a copy, which `commit` writes back.
    """

    shard: Shard | None = None
    is_owner = True

    def __init__(self, driver: "StepDriver", param: Tensor, grad: Tensor | None, group: Group) -> None:
        self.driver, self.param, self.group = driver, param, group
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._found: dict[str, Tensor] = {}
        self._order: list[int] | None = None
        weight = self.operand(param)
        may_reorder = self.shard is None and not weight.is_contiguous()
        if may_reorder and _engine.is_plain(weight):
            order = sorted(range(weight.ndim), key=weight.stride, reverse=True)
            if self._is_elementwise(weight.shape) and self._is_elementwise(weight.permute(order).shape):
                self._order = order
        self.weight = self._writable(weight)
        self.writes_back = bool(self._copies)  # whether the engine's result has yet to reach the parameter
        self.grad = None if grad is None else _readable(self._ordered(self.operand(grad)))

    def part(self, tensor: Tensor) -> Tensor:
        """What this rank updates of the parameter or its gradient."""
        return tensor.detach()

    def operand(self, tensor: Tensor) -> Tensor:
        """Where the engine is to find that part."""
        return self.part(tensor)

    def values(self) -> Tensor:
        """This rank's weights, where the user keeps them."""
        values = self.part(self.param)
        return values if _engine.is_plain(values) else self.weight

    def specs(self, shape: Sequence[int] | None = None) -> list[_engine.StateSpec]:
        shape = self.part(self.param).shape if shape is None else shape
        return _engine.state_specs(self.group, self.driver.rule, dtype_name(self.param), shape, self.shard)

    def allocate(self, spec: _engine.StateSpec) -> Tensor:
        """Zeros for a state entry, in the form in which `optimizer.state` holds it."""
        dtype = getattr(torch, spec.dtype)
        if spec.extent == "element" and self._order is not None:
            return torch.empty_permuted(
                self.param.shape, self._order, dtype=dtype, device=self.param.device
            ).zero_()
        return torch.zeros(spec.shape, dtype=dtype, device=self.param.device)

    def unwrap(self, entry: Tensor) -> Tensor:
        """The plain tensor in a state entry."""
        return entry

    def find(self, name: str) -> Any:
        entry = self.driver.state.get(self.param, {}).get(name)
        if name == "step" and entry is not None and getattr(entry, "device", None) != self.weight.device:
            entry = self.driver.adopt(self.param, name, self.weight.device)
        if not isinstance(entry, Tensor) or entry.layout != torch.strided:
            return entry
        if name not in self._found:
            if self._order and _is_freed(self.unwrap(entry)):  # torch cannot permute it
                raise ValueError(
                    f"a parameter of shape {list(self.param.shape)} has the state '{name}' without memory. "
                    "Bring it back first."
                )
            self._found[name] = self._writable(self.unwrap(entry))
        return self._found[name]

    def create(self, spec: _engine.StateSpec) -> Any:
        self.driver.state[self.param][spec.name] = self.allocate(spec)
        return self.find(spec.name)

    def convert(self, key: str, name: str) -> None:
        assigned_state.convert(self, key, name)
        self._found.pop(key, None)

    def reload(self) -> None:
        for original, copy in self._copies:
            copy.copy_(original)

    def commit(self) -> None:
        for original, copy in self._copies:
            original.copy_(copy)

    def _is_elementwise(self, shape: Sequence[int]) -> bool:
        """Whether state is 8-bit depends on the last dimension, so it may differ between two orders."""
        by_element = all(spec.extent in ("element", "scalar") for spec in self.specs(shape))
        return by_element and not _engine.is_matrix_rule(self.group, self.driver.rule)

    def _ordered(self, tensor: Tensor) -> Tensor:
        return tensor.permute(self._order) if self._order and tensor.ndim == len(self._order) else tensor

    def _writable(self, tensor: Tensor) -> Tensor:
        tensor = self._ordered(tensor)
        if (tensor.is_contiguous() and _engine.is_plain(tensor)) or _is_freed(tensor):  # which is refused
            return tensor
        self._copies.append((tensor, _plain_copy(tensor)))
        return self._copies[-1][1]


@functools.cache
def _keep_forks_to_one_thread() -> None:
    """A step leaves OpenMP with threads that a forked child lacks, and torch would wait for them there."""
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class StepDriver:
    """Runs an optimizer's steps; the bindings call back into it. It holds no tensor between steps."""

    reads_in_place = True  # whether the bindings may read a contiguous parameter without a StandIn
    placements: Sequence[Placement] = ()  # by the engine's id
    axes: Sequence[Ranks] = ()
    norm_group: Ranks | None = None
    function_axes: Sequence["Axis"] = ()  # the ranks that share the matrices of users' matrix rules

    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self.rule = optimizer._rule
        self.stand_ins: dict[int, StandIn] = {}  # of the step in progress, by the engine's id
        self._matrix_functions = matrix_functions.MatrixFunctions()

    @property
    def state(self) -> State:
        return self._optimizer.state

    @property
    def groups(self) -> list[Group]:
        return self._optimizer.param_groups

    def step(self, engine: _engine.Engine, **inputs: Any) -> list[Tensor]:
        """Runs a step, a part of one or another operation, and returns the parameters that took part.
        `inputs` are keywords of `engine.begin`."""
        threads = torch.get_num_threads()
        if threads > 1:
            _keep_forks_to_one_thread()
        try:
            params = engine.begin(self.groups, self.state, self, threads, **inputs)
            # So that autograd notices a backward pass through a graph that saw the old weights.
            torch.autograd.graph.increment_version(params)
            if self.stand_ins:
                self.run(engine, self._sharing_memory(params))
            else:
                engine.finish()
        finally:
            self.stand_ins.clear()
            engine.release()
        self._matrix_functions.raise_failures(self.groups, self.state, self.function_axes)
        return params

    def run_matrix_function(self, number: int, param: Tensor, group: Group, name: str, *call: Any) -> None:
        self._matrix_functions.run(number, self.state[param], group, name, matrix_functions.Call(*call))

    def allocate(self, engine: _engine.Engine) -> None:
        """Creates the state that a step would."""
        try:
            engine.allocate(self.groups, self.state, self)
        finally:
            self.stand_ins.clear()
            engine.release()
        matrix_functions.allocate(self)

    def only_zeros(self, grads: Sequence[Tensor]) -> bool:
        return bool(grads) and not any(grad.is_sparse or grad.any() for grad in grads)

    def stand_in(self, param: Tensor, grad: Tensor | None, group: Group, name: str) -> StandIn:
        check_parameter(param, grad, name)
        return StandIn(self, param, grad, group)

    def localize(
        self, number: int, param: Tensor, grad: Tensor | None, group: Group, name: str
    ) -> StandIn | None:
        if grad is None and not self._takes_part_without_gradient(param):
            return None
        self.stand_ins[number] = self.stand_in(param, grad, group, name)
        return self.stand_ins[number]

    def _takes_part_without_gradient(self, param: Tensor) -> bool:
        return param in self.state

    def after_load(self) -> None:
        """Completes the state that a state dict has given this rank."""

    def with_owned(self, param: Tensor, entries: dict[str, Any]) -> dict[str, Any]:
        """A copy of a parameter's state, completed by the plain tensors that only other ranks have."""
        return entries

    def create(self, param: Tensor, spec: _engine.StateSpec) -> Tensor:
        zeros = torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device=param.device)
        self.state[param][spec.name] = zeros
        return zeros

    def adopt(self, param: Tensor, name: str, device: torch.device | None = None) -> Any:
        """Brings a state entry back into the engine's form, where that loses nothing. Frameworks move state
        between devices but pass over `step`, or put a number there."""
        entry = self.state[param][name]
        is_tensor = isinstance(entry, Tensor)
        if name == "step" and (entry.numel() == 1 if is_tensor else isinstance(entry, Real)):
            entry = torch.tensor(float(entry), dtype=torch.float32, device=device or param.device)
        elif is_tensor and entry.layout == torch.strided:
            entry = _readable(entry)
        self.state[param][name] = entry
        return entry

    def run(self, engine: _engine.Engine, sharing_memory: Sequence[int]) -> None:
        """Finishes a step with stand-ins. One that shares memory starts from what earlier ones wrote."""
        try:
            for number in sharing_memory:
                own = [self.stand_ins.pop(number)] if number in self.stand_ins else []
                for stand_in in own:
                    stand_in.reload()
                engine.update([number])
                self._write_back(own)
            engine.finish()
        finally:
            # A signal's handler may raise as the engine returns, and must not part the copies from the rest.
            self._write_back(list(self.stand_ins.values()))

    def _write_back(self, stand_ins: list[StandIn]) -> None:
        for stand_in in stand_ins:
            stand_in.commit()

    def _sharing_memory(self, params: list[Tensor]) -> list[int]:
        """The ids of those that overlap, unless the engine sees all weights and so orders them itself."""
        if not any(stand_in.writes_back for stand_in in self.stand_ins.values()):
            return []
        shared = shared_memory.overlapping(params)
        everyone = (param for group in self.groups for param in group["params"])
        return [number for number, param in enumerate(everyone) if id(param) in shared] if shared else []
