"""Plain, contiguous stand-ins for parameters that the engine cannot read as they are."""

from collections.abc import Iterable, MutableMapping, Sequence
from numbers import Real
from typing import Any, Protocol

import torch
from torch import Tensor

from schuss import _engine
from schuss._checkpoint.formats import scale_name
from schuss._step import assigned_state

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


def _readable(tensor: Tensor) -> Tensor:
    """The tensor's values in contiguous memory. A ZeroTensor has no memory at all."""
    if _engine.is_plain(tensor) and not tensor._is_zerotensor():
        return tensor.resolve_neg().contiguous()
    return _plain_copy(tensor)


def check_parameter(param: Tensor, grad: Tensor | None, name: str) -> None:
    check_plain(param, name)
    if grad is not None:
        check_plain(grad, f"the gradient of {name}")
    if any(step == 0 and size > 1 for step, size in zip(param.stride(), param.shape, strict=True)):
        raise ValueError(f"{name} is an expanded view, whose elements share memory. Clone it.")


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


class StandIn:
    """One parameter for the length of one step. The bindings read its attributes.

    A tensor that is dense in another order of its dimensions, as under channels_last, is used where it lies
    if no state depends on rows. Anything else goes through a copy, which `commit` writes back.
    """

    shard: tuple[Sequence[int], Sequence[int], bool] | None = None  # the fields of schuss::Shard
    sharded_over = 0
    counted = True
    courier: Courier | None = None
    owner = 0

    def __init__(self, driver: "StepDriver", param: Tensor, grad: Tensor | None, group: Group) -> None:
        self.driver, self.param, self.group = driver, param, group
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._found: dict[str, Tensor] = {}
        self._order: list[int] | None = None
        weight = self.part(param)
        may_reorder = self.shard is None and not weight.is_contiguous()
        if may_reorder and _engine.is_plain(weight):
            order = sorted(range(weight.ndim), key=weight.stride, reverse=True)
            if self._is_elementwise(weight.shape) and self._is_elementwise(weight.permute(order).shape):
                self._order = order
        self.weight = self._writable(weight)
        self.grad = None if grad is None else _readable(self._ordered(self.part(grad)))

    @property
    def is_owner(self) -> bool:
        return self.courier is None or self.owner == self.courier.rank

    def part(self, tensor: Tensor) -> Tensor:
        """What this rank updates of the parameter or its gradient."""
        return tensor.detach()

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
            self._found[name] = self._writable(self.unwrap(entry))
        return self._found[name]

    def create(self, spec: _engine.StateSpec) -> Any:
        self.driver.state[self.param][spec.name] = self.allocate(spec)
        return self.find(spec.name)

    def convert(self, key: str, name: str) -> None:
        assigned_state.convert(self, key, name)
        self._found.pop(key, None)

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
        if tensor.is_contiguous() and _engine.is_plain(tensor):
            return tensor
        self._copies.append((tensor, _plain_copy(tensor)))
        return self._copies[-1][1]


class StepDriver:
    """What the bindings call back into during one step, and how that step's stages are run."""

    plain = True  # whether a contiguous, plain parameter needs no StandIn
    axes: Sequence[Ranks] = ()
    norm_group: Ranks | None = None

    def __init__(self, state: State, rule: str) -> None:
        self.state, self.rule = state, rule
        self.stand_ins: list[StandIn] = []

    def prepare(self, needs_grad: bool) -> None:
        """What has to happen before a step can begin."""

    def only_zeros(self, grads: Sequence[Tensor]) -> bool:
        return bool(grads) and not any(grad.is_sparse or grad.any() for grad in grads)

    def stand_in(self, param: Tensor, grad: Tensor | None, group: Group, name: str) -> StandIn:
        check_parameter(param, grad, name)
        return StandIn(self, param, grad, group)

    def localize(self, param: Tensor, grad: Tensor | None, group: Group, name: str) -> StandIn | None:
        if grad is None and param not in self.state:
            return None
        self.stand_ins.append(self.stand_in(param, grad, group, name))
        return self.stand_ins[-1]

    def with_owned(self, param: Tensor, entries: dict[str, Any]) -> dict[str, Any]:
        """A copy of a parameter's state, completed by what another rank keeps as its owner."""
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

    def run(self, engine: _engine.Engine) -> None:
        """Runs a step that has begun."""
        try:
            engine.finish()
        finally:
            # A signal's handler may raise as the engine returns, and must not part the copies from the rest.
            for stand_in in self.stand_ins:
                stand_in.commit()
