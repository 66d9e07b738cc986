"""Updates GPU parameters on the CPU, where their state lives.

The engine works on pinned stand-ins. Gradients and weights come down in buckets, and each bucket's weights
go back up while the next is updated. Weights come down at every step, as the user may have written to them.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from schuss import _engine
from schuss._step import fingerprints
from schuss._step.driver import Group, StandIn, StepDriver, check_parameter

# A copy of this size takes about a millisecond: long beside its launch, and short beside a step.
BUCKET_BYTES = 32 << 20

Copies = Iterable[tuple[Tensor, Tensor]]  # each a target and its source
Wait = Callable[[], None]  # returns when copies have arrived


def wanted(groups: Sequence[Group]) -> bool:
    return any(group.get("offload") for group in groups)


def is_remote(tensor: Tensor) -> bool:
    """A CPU parameter's state and update are where `offload` wants them already."""
    return tensor.is_cuda


def applies(param: Tensor, group: Group) -> bool:
    return bool(group.get("offload")) and is_remote(param)


def host_tensor(shape: Sequence[int], dtype: torch.dtype, param: Tensor) -> Tensor:
    """It comes from torch's cache of pinned memory, and is empty."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=param.is_cuda)


@functools.cache
def _streams(device: torch.device) -> tuple[Any, Any]:
    stream = torch.get_device_module(device).Stream
    return stream(device), stream(device)


class Link:
    """Copies that follow what a device's current stream has been given so far. Each direction keeps its
    order, and the two overlap."""

    def __init__(self, device: torch.device) -> None:
        self._api = torch.get_device_module(device)
        self._down, self._up = _streams(device)
        self._current = self._api.current_stream(device)
        # What goes up has come down before, so it is behind the backward pass too.
        self._down.wait_stream(self._current)

    def fetch(self, copies: Copies) -> Wait:
        """Starts copies to the host."""
        return self._start(self._down, copies)

    def send(self, copies: Copies) -> None:
        self._start(self._up, copies)

    def follow_sends(self) -> None:
        """What the current stream is given from now on sees the weights that were sent."""
        self._current.wait_stream(self._up)

    def drain(self) -> None:
        """After this no copy is in flight, so any stream may use, and anyone may free, the tensors."""
        for stream in (self._down, self._up):
            self._start(stream, ())()

    def _start(self, stream: Any, copies: Copies) -> Wait:
        done = self._api.Event()
        with self._api.stream(stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
            done.record(stream)
        wait: Wait = done.synchronize
        return wait


class Staged(StandIn):
    """Its weight and gradient are on the host, and are empty until they are fetched."""

    def __init__(self, driver: StepDriver, param: Tensor, grad: Tensor | None, group: Group) -> None:
        super().__init__(driver, param, grad, group)
        self.remote_grad = None if grad is None else self.part(grad)  # what is left to fetch
        self.fingerprint: fingerprints.Fingerprint | None = None  # of what a hook has fetched into `grad`
        self.writes_back = True

    def operand(self, tensor: Tensor) -> Tensor:
        return host_tensor(self.part(tensor).shape, tensor.dtype, self.param)

    def values(self) -> Tensor:
        return self.part(self.param)

    def allocate(self, spec: _engine.StateSpec) -> Tensor:
        return host_tensor(spec.shape, getattr(torch, spec.dtype), self.param).zero_()

    def find(self, name: str) -> Any:
        state = self.driver.state.get(self.param, {})
        entry = state.get(name)
        # Some frameworks move all state to its parameter's device.
        if isinstance(entry, Tensor) and entry.is_cuda:
            state[name] = entry.cpu()
        return super().find(name)

    def reload(self) -> None:
        self._copies.append((self.values(), self.weight))
        super().reload()


def _keep_early_copies(staged: Iterable[Staged]) -> None:
    """A gradient that is still what its hook fetched is not fetched again."""
    early = [
        (own, own.fingerprint, own.remote_grad)
        for own in staged
        if own.fingerprint and own.remote_grad is not None
    ]
    same = fingerprints.unchanged([before for _, before, _ in early], [now for _, _, now in early])
    for own, _, _ in itertools.compress(early, same):
        own.remote_grad = None


@dataclass
class _Bucket:
    link: Link
    staged: dict[int, Staged] = field(default_factory=dict)  # by the engine's id

    def fetch_gradients(self) -> Wait:
        """Those that hooks have started are ahead of these, and so arrive with them."""
        pairs = ((stand_in.grad, stand_in.remote_grad) for stand_in in self.staged.values())
        return self.link.fetch(
            [(own, remote) for own, remote in pairs if own is not None and remote is not None]
        )

    def fetch_weights(self) -> Wait:
        return self.link.fetch([(stand_in.weight, stand_in.values()) for stand_in in self.staged.values()])


def bucket_numbers(sizes: Iterable[int]) -> list[int]:
    """For tensors of so many bytes. One that would overfill a bucket starts the next."""
    numbers, number, used = [], 0, 0
    for size in sizes:
        if used and used + size > BUCKET_BYTES:
            number, used = number + 1, 0
        numbers.append(number)
        used += size
    return numbers


class OffloadDriver(StepDriver):
    reads_in_place = False

    def stand_in(self, param: Tensor, grad: Tensor | None, group: Group, name: str) -> StandIn:
        check_parameter(param, grad, name)
        return (Staged if applies(param, group) else StandIn)(self, param, grad, group)

    def localize(
        self, number: int, param: Tensor, grad: Tensor | None, group: Group, name: str
    ) -> StandIn | None:
        stand_in = super().localize(number, param, grad, group, name)
        early = self._optimizer._offload_in_backward.take(param, grad)
        if early and isinstance(stand_in, Staged):
            stand_in.grad, stand_in.fingerprint = early.values.view(stand_in.weight.shape), early.fingerprint
        return stand_in

    def run(self, engine: _engine.Engine, sharing_memory: Sequence[int]) -> None:
        staged = {number: own for number, own in self.stand_ins.items() if isinstance(own, Staged)}
        links = {device: Link(device) for device in {own.param.device for own in staged.values()}}
        for device in links:
            _keep_early_copies(own for own in staged.values() if own.param.device == device)
        buckets: dict[Hashable, _Bucket] = {}
        for bucket, number in sorted(zip(self._bucket_numbers(staged), staged, strict=True)):
            device = staged[number].param.device
            buckets.setdefault((bucket, device), _Bucket(links[device])).staged[number] = staged[number]
        try:
            self._pipeline(engine, list(buckets.values()), sharing_memory)
            super().run(engine, sharing_memory)
        finally:
            for link in links.values():
                link.drain()

    def _bucket_numbers(self, staged: dict[int, Staged]) -> list[int]:
        return bucket_numbers(stand_in.weight.nbytes for stand_in in staged.values())

    def _pipeline(self, engine: _engine.Engine, buckets: list[_Bucket], without: Sequence[int]) -> None:
        measured = engine.needs_measuring()
        gradients = [bucket.fetch_gradients() for bucket in buckets if measured]
        weights = []
        for bucket in buckets:
            if not measured:
                bucket.fetch_gradients()
            weights.append(bucket.fetch_weights())
        for bucket, wait in zip(buckets, gradients, strict=False):
            wait()
            engine.measure(list(bucket.staged))
        if any(_engine.rule_traits(group.get("rule", self.rule)).global_sums for group in self.groups):
            for wait in weights:  # The first update reads them all.
                wait()
        for bucket, wait in zip(buckets, weights, strict=True):
            wait()
            numbers = [number for number in bucket.staged if number not in without]
            engine.update(numbers)
            self._send([self.stand_ins.pop(number) for number in numbers], bucket.link)

    def _send(self, updated: list[StandIn], link: Link) -> None:
        link.send([(stand_in.values(), stand_in.weight) for stand_in in updated])
        link.follow_sends()
        self._write_back(updated)
