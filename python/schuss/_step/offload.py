"""Updates GPU parameters on the CPU, where their state lives.

The engine works on pinned stand-ins. Gradients and weights come down in buckets, and each bucket's weights
go back up while the next is updated. Weights come down at every step, as the user may have written to them.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from schuss import _engine
from schuss._step.driver import Group, StandIn, StepDriver, check_parameter

# A copy of this size takes about a millisecond: long beside its launch, and short beside a step.
BUCKET_BYTES = 32 << 20

Copies = Iterable[tuple[Tensor, Tensor]]  # each a target and its source


def wanted(groups: Sequence[Group]) -> bool:
    return any(group.get("offload") for group in groups)


def check(groups: Sequence[Group]) -> None:
    if wanted(groups) and any(group.get("capturable") for group in groups):
        raise ValueError("'offload' cannot go with 'capturable': a graph holds no CPU work. Leave one out.")


def is_remote(tensor: Tensor) -> bool:
    """A CPU parameter's state and update are where `offload` wants them already."""
    return tensor.is_cuda


@functools.cache
def _streams(device: torch.device) -> tuple[Any, Any]:
    stream = torch.get_device_module(device).Stream
    return stream(device), stream(device)


class Link:
    """One device's copies during one step. Each direction keeps its order, and the two overlap."""

    def __init__(self, device: torch.device) -> None:
        self._api = torch.get_device_module(device)
        self._down, self._up = _streams(device)
        # What goes up has come down before, so it is behind the backward pass too.
        self._down.wait_stream(self._api.current_stream(device))

    def fetch(self, copies: Copies) -> Callable[[], None]:
        """Starts copies to the host, and returns a function that waits for them."""
        return self._start(self._down, copies)

    def send(self, copies: Copies) -> None:
        self._start(self._up, copies)

    def drain(self) -> None:
        """After this no copy is in flight, so any stream may use, and anyone may free, the tensors."""
        for stream in (self._down, self._up):
            self._start(stream, ())()

    def _start(self, stream: Any, copies: Copies) -> Callable[[], None]:
        done = self._api.Event()
        with self._api.stream(stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
            done.record(stream)
        wait: Callable[[], None] = done.synchronize
        return wait


class Staged(StandIn):
    """The stand-ins come from torch's cache of pinned memory, and are empty until they are fetched."""

    def __init__(self, driver: StepDriver, param: Tensor, grad: Tensor | None, group: Group) -> None:
        self._pinned = param.is_cuda
        self._copies_on_host = {id(t): self._empty(t.shape, t.dtype) for t in (param, grad) if t is not None}
        super().__init__(driver, param, grad, group)
        self.remote_grad = None if grad is None else grad.detach()
        self.writes_back = True

    def part(self, tensor: Tensor) -> Tensor:
        return self._copies_on_host[id(tensor)]

    def values(self) -> Tensor:
        return self.param.detach()

    def allocate(self, spec: _engine.StateSpec) -> Tensor:
        return self._empty(spec.shape, getattr(torch, spec.dtype)).zero_()

    def find(self, name: str) -> Any:
        state = self.driver.state.get(self.param, {})
        entry = state.get(name)
        # Some frameworks move all state to its parameter's device.
        if isinstance(entry, Tensor) and entry.is_cuda:
            state[name] = self._empty(entry.shape, entry.dtype).copy_(entry)
        return super().find(name)

    def reload(self) -> None:
        self._copies.append((self.values(), self.weight))
        super().reload()

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._pinned)


@dataclass
class _Bucket:
    link: Link
    staged: dict[int, Staged] = field(default_factory=dict)  # by the engine's id
    size: int = 0

    def fetch_gradients(self) -> Callable[[], None]:
        pairs = ((stand_in.grad, stand_in.remote_grad) for stand_in in self.staged.values())
        return self.link.fetch(
            [(own, remote) for own, remote in pairs if own is not None and remote is not None]
        )

    def fetch_weights(self) -> Callable[[], None]:
        return self.link.fetch([(stand_in.weight, stand_in.values()) for stand_in in self.staged.values()])

    def update(self, engine: _engine.Engine, without: Sequence[int]) -> None:
        own = {number: stand_in for number, stand_in in self.staged.items() if number not in without}
        engine.update(list(own))
        self.link.send([(stand_in.values(), stand_in.weight) for stand_in in own.values()])


class OffloadDriver(StepDriver):
    reads_in_place = False

    def stand_in(self, param: Tensor, grad: Tensor | None, group: Group, name: str) -> StandIn:
        check_parameter(param, grad, name)
        return (Staged if group.get("offload") and is_remote(param) else StandIn)(self, param, grad, group)

    def run(self, engine: _engine.Engine, sharing_memory: Sequence[int]) -> None:
        staged = {number: own for number, own in self.stand_ins.items() if isinstance(own, Staged)}
        links = {device: Link(device) for device in {own.param.device for own in staged.values()}}
        buckets: list[_Bucket] = []
        for number, stand_in in staged.items():
            link = links[stand_in.param.device]
            if not buckets or buckets[-1].link is not link or buckets[-1].size >= BUCKET_BYTES:
                buckets.append(_Bucket(link))
            buckets[-1].staged[number] = stand_in
            buckets[-1].size += stand_in.weight.nbytes
        try:
            self._pipeline(engine, buckets, sharing_memory)
            super().run(engine, sharing_memory)
        finally:
            for link in links.values():
                link.drain()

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
            bucket.update(engine, without)
