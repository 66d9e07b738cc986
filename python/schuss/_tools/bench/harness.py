"""What a suite is made of.

A suite is a module in `suites/` with a function `rows(device, models) -> list[Row]`, where `models` are those
that the user chose, if any. Most rows are a `Race`; any function from a workload to results is a row too.
A suite may also have `summary(records) -> str`, which is printed at the end.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from schuss import _engine
from schuss._tools.bench.meters import Step, median_seconds, peak_bytes
from schuss._tools.bench.workloads import Workload

# Makes its own tensors, and returns one whole step over them.
Contender = Callable[[Workload], Step]


@dataclass(frozen=True)
class Result:
    """One line of the table. Without a value, `note` says why there is none."""

    measure: str
    value: float | None = None
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None
    schuss_ms: float | None = None
    peer_ms: float | None = None
    note: str = ""

    @property
    def met(self) -> bool | None:
        if self.value is None or (self.at_least is None and self.at_most is None):
            return None
        too_low = self.at_least is not None and self.value < self.at_least
        too_high = self.at_most is not None and self.value > self.at_most
        return not (too_low or too_high)


def compared(measure: str, ours: float, theirs: float, at_least: float | None = None) -> Result:
    """A peer's seconds over ours."""
    return Result(measure, theirs / ours, at_least=at_least, schuss_ms=1e3 * ours, peer_ms=1e3 * theirs)


def megabytes(measure: str, size: float | None, at_most: float | None = None) -> Result:
    """`size` is in bytes, as `peak_bytes` gives it, and `at_most` in megabytes."""
    if size is None:
        return Result(measure, unit="MB", at_most=at_most, note="not measurable here")
    return Result(measure, size / 1e6, "MB", at_most=at_most)


@dataclass(frozen=True)
class Row:
    key: str  # for --row
    title: str
    measure: Callable[[Workload], Iterable[Result]]
    models: Sequence[str] = ()  # if the row is about these, whichever the user chose


class Unavailable(Exception):
    """Raised by a peer that cannot run here. The message goes into the table."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:80] or type(error).__name__


def warmed_up(make: Callable[[], Step], needs: str | None = None) -> Step:
    """A peer's step, which has run once. Other people's packages fail in every way, often on import."""
    if needs and not find_spec(needs):
        raise Unavailable("not installed")
    try:
        step = make()
        step()
    except (Unavailable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        what = "will not import" if isinstance(error, ImportError) else "will not run"
        raise Unavailable(f"{what}: {first_line(error)}") from error
    return step


@dataclass(frozen=True)
class Peer:
    name: str
    make: Contender
    at_least: float | None = None  # its time over ours
    needs: str | None = None  # a module
    slow: bool = False  # compiles, or takes seconds a step


@dataclass(frozen=True)
class Sweep:
    """One trip through memory: the bytes per element of each tensor that it reads, or reads and rewrites."""

    read: Sequence[int]
    rewritten: Sequence[int] = ()


def bytes_moved(sweeps: Sequence[Sweep], workload: Workload) -> int:
    return workload.elements * sum(sum(sweep.read) + 2 * sum(sweep.rewritten) for sweep in sweeps)


def _loop(sweeps: Sequence[Sweep], workload: Workload) -> Step:
    def streams(sizes: Sequence[int]) -> list[list[torch.Tensor]]:
        dtypes = {1: torch.int8, 2: torch.int16, 4: torch.int32}
        return [[torch.ones(shape, dtype=dtypes[n]) for shape in workload.shapes.values()] for n in sizes]

    loops = [_engine.Traffic(streams(sweep.read), streams(sweep.rewritten)) for sweep in sweeps]
    return lambda: [loop.run(torch.get_num_threads()) for loop in loops]


def _copy(sweeps: Sequence[Sweep], workload: Workload) -> Step:
    size = bytes_moved(sweeps, workload) // 2  # a copy reads and writes each byte
    source = torch.ones(min(size, 2**31), dtype=torch.uint8, device=workload.device)
    target = torch.empty_like(source)
    lengths = [min(len(source), size - start) for start in range(0, size, len(source))]
    return lambda: [target[:length].copy_(source[:length]) for length in lengths]


def ceiling(sweeps: Sequence[Sweep], device: torch.device, at_least: float | None = None) -> Peer:
    """The peer that moves the bytes of `sweeps` and computes nothing."""
    if device.type == "cuda":
        return Peer("a copy of as many bytes", lambda workload: _copy(sweeps, workload), at_least)
    return Peer("a loop that only moves the bytes", lambda workload: _loop(sweeps, workload), at_least)


@dataclass(frozen=True)
class Race:
    """Our step, interleaved with each peer's. One peer is alive at a time, so that large models fit."""

    ours: Contender
    peers: Sequence[Peer]
    sweeps: Sequence[Sweep] = ()  # what our step has to move, for GB/s
    in_place: bool = True  # our step should allocate nothing proportional to the model

    def __call__(self, workload: Workload) -> Iterator[Result]:
        step = self.ours(workload)
        step()  # makes the state
        for peer in self.peers:
            try:
                yield _against(peer, step, workload)
            except Unavailable as reason:
                yield Result(f"vs {peer.name}", at_least=peer.at_least, note=str(reason))
            gc.collect()  # optimizers hold reference cycles

        if self.sweeps:
            (seconds,) = median_seconds([step], workload.device, workload.seconds / 4)
            bandwidth = bytes_moved(self.sweeps, workload) / seconds / 1e9
            yield Result("bandwidth", bandwidth, "GB/s", schuss_ms=1e3 * seconds)
        yield allocated(step, workload, self.in_place)


def _against(peer: Peer, step: Step, workload: Workload) -> Result:
    if peer.slow and workload.quick:
        raise Unavailable("left out")
    other = warmed_up(lambda: peer.make(workload), peer.needs)
    ours, theirs = median_seconds([step, other], workload.device, workload.seconds)
    return compared(f"vs {peer.name}", ours, theirs, peer.at_least)


def time_per_parameter(step: Step, workload: Workload) -> Result:
    (seconds,) = median_seconds([step], workload.device, workload.seconds / 2)
    return Result("time per parameter", 1e12 * seconds / workload.elements, "ps", schuss_ms=1e3 * seconds)


def allocated(step: Step, workload: Workload, in_place: bool = True, what: str = "a step") -> Result:
    """Memory taken by a step that has run before. In place means 1% of the fp32 weights, or else 4 MB."""
    limit = max(4, round(0.01 * 4 * workload.elements / 1e6)) if in_place else None
    return megabytes(f"allocated by {what}", peak_bytes(step, workload.device), limit)
