"""Whether the time per parameter holds as the model grows."""

from collections.abc import Iterator, Sequence

import torch

from schuss._tools.bench.harness import Result, Row, allocated, time_per_parameter
from schuss._tools.bench.ours import clipped_adamw
from schuss._tools.bench.workloads import Workload
from schuss._tools.machine import memory_bytes


def _measure(workload: Workload) -> Iterator[Result]:
    needed = 16 * workload.elements
    # The system would swap or kill the process, where a GPU's allocator raises an error.
    if workload.device.type == "cpu" and needed > 0.6 * memory_bytes(workload.device):
        yield Result("time per parameter", unit="ps", note=f"left out: takes {needed / 1e9:.0f} GB")
        return
    step = clipped_adamw(workload)
    yield time_per_parameter(step, workload)
    yield allocated(step, workload)


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    sizes = models or ("gpt2-12m", "gpt2-124m", "gpt2-700m")
    return [Row("size", "AdamW with clipping", _measure, sizes)]
