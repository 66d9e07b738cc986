"""Whether the time per parameter holds as the model grows."""

import os
from collections.abc import Iterator, Sequence

import torch

from schuss._tools.bench.harness import Result, Row, allocated
from schuss._tools.bench.meters import median_seconds
from schuss._tools.bench.suites.core import clipped_adamw
from schuss._tools.bench.workloads import Workload


def _time_per_parameter(workload: Workload) -> Iterator[Result]:
    needed = 16 * workload.elements
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # The system would swap or kill the process, where a GPU's allocator raises an error.
    if workload.device.type == "cpu" and needed > 0.6 * memory:
        yield Result("time per parameter", unit="ps", note=f"left out: takes {needed / 1e9:.0f} GB")
        return
    step = clipped_adamw(workload)
    (seconds,) = median_seconds([step], workload.device, workload.seconds / 2)
    yield Result("time per parameter", 1e12 * seconds / workload.elements, "ps", schuss_ms=1e3 * seconds)
    yield allocated(step, workload)


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    sizes = models or ("gpt2-12m", "gpt2-124m", "gpt2-700m")
    return [Row("size", "AdamW with clipping", _time_per_parameter, sizes)]
