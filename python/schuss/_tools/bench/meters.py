"""Time and memory of a step."""

import ctypes
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from schuss._distributed.collectives import Axis, largest, on_any_rank
from schuss._tools.machine import now

Step = Callable[[], object]

_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 500
_STEPS_BETWEEN_EVENTS = 4
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def _time(step: Step, device: torch.device) -> float:
    if device.type == "cpu":
        begin = time.perf_counter()
        step()
        return time.perf_counter() - begin
    # In training the host runs ahead of the GPU. So it does here, behind one step that is not timed.
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(_STEPS_BETWEEN_EVENTS):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / _STEPS_BETWEEN_EVENTS


def median_seconds(steps: Sequence[Step], device: torch.device, seconds: float) -> list[float]:
    """Times the steps in turn for about `seconds`, so that a change in the machine's load meets them all."""
    for step in steps:
        step()  # makes state, compiles
    times: list[list[float]] = [[] for _ in steps]
    deadline = time.perf_counter() + seconds
    for done in range(_MOST_ROUNDS):
        # Ranks that ran different numbers of steps would wait for each other for ever.
        if on_any_rank(done >= _FEWEST_ROUNDS and time.perf_counter() > deadline):
            break
        for step, taken in zip(steps, times, strict=True):
            taken.append(_time(step, device))
    return list(map(statistics.median, times))


def mean_seconds(steps: Sequence[Step], device: torch.device, count: int) -> list[float]:
    """Times the steps in turn, `count` times each after a first call. For steps that differ in their cost."""
    totals = [0.0] * len(steps)
    for done in range(count + 1):
        for number, step in enumerate(steps):
            start = now(device)
            step()
            totals[number] += now(device) - start if done else 0
    return [total / count for total in totals]


def largest_among_ranks(value: float) -> float:
    return largest(torch.tensor([value], dtype=torch.float64), [Axis()]).item()


def _peak_resident_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


@contextmanager
def unpooled_memory() -> Iterator[None]:
    """Has glibc give a freed tensor's pages back at once, so that `peak_bytes` counts live tensors alone."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 64 << 10)
    mallopt(_M_TRIM_THRESHOLD, 128 << 10)
    try:
        yield
    finally:  # to where glibc moves them by itself, once it has seen large tensors
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """The most memory that the step holds beyond what was held before. None where the system does not tell.

    On the CPU this counts resident pages, and so sees what C++ allocates as well as what torch does.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if sys.platform != "linux":
        return None
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the step could reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except (AttributeError, OSError):
        return None
    before = _peak_resident_bytes()
    step()
    return max(0, _peak_resident_bytes() - before)
