"""The launch sizes worth trying on a GPU, each against the defaults. It runs only when asked for."""

import gc
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import schuss
from schuss._tools.bench.harness import Result, Row, compared
from schuss._tools.bench.meters import median_seconds
from schuss._tools.bench.ours import clipping_optimizer
from schuss._tools.bench.workloads import Workload

# Environment variables, which an optimizer reads when it first uses a GPU.
SETTINGS = {
    "SCHUSS_CUDA_UPDATE_CHUNK": (2048, 4096, 16384, 32768),
    "SCHUSS_CUDA_MEASURE_CHUNK": (8192, 16384, 65536),
    "SCHUSS_CUDA_BLOCKS_PER_SM": (2, 3, 4),
}


def _stepped(
    workload: Workload, dtype: torch.dtype, options: dict[str, Any], **variables: int
) -> schuss.Optimizer:
    environment = dict.fromkeys(SETTINGS, "") | {name: str(value) for name, value in variables.items()}
    with patch.dict(os.environ, environment):
        optimizer = clipping_optimizer(workload.parameters(dtype), **options)
        optimizer.step()
    return optimizer


def _tensors(optimizer: schuss.Optimizer) -> list[Tensor]:
    return [tensor for param, state in optimizer.state.items() for tensor in (param, *state.values())]


def _try_settings(dtype: torch.dtype, options: dict[str, Any], workload: Workload) -> Iterator[Result]:
    def measure(**variables: int) -> Result:
        gc.collect()  # optimizers hold reference cycles
        usual, tuned = _stepped(workload, dtype, options), _stepped(workload, dtype, options, **variables)
        before, after = median_seconds([usual.step, tuned.step], workload.device, workload.seconds)
        name = " ".join(f"{name}={value}" for name, value in variables.items())
        # Both have taken the same number of steps.
        if not all(map(torch.equal, _tensors(usual), _tensors(tuned))):
            return Result(name, note="gave other bits")
        return compared(name, after, before)

    best = {}
    for variable, values in SETTINGS.items():
        results = {value: measure(**{variable: value}) for value in values}
        yield from results.values()
        gain, value = max((result.value or 0, value) for value, result in results.items())
        if gain > 1.01:
            best[variable] = value
    if len(best) > 1:
        yield measure(**best)


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    if device.type != "cuda":
        raise ValueError("The suite 'launch' tunes a GPU's kernels. Add --device cuda.")
    steps: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
        "fp32": (torch.float32, {}),
        "bf16": (torch.bfloat16, {}),
        "int8": (torch.bfloat16, {"master": "split8", "state_dtype": "int8"}),
        "metrics": (torch.float32, {"metrics_every": 1}),
    }
    return [
        Row(
            f"launch_{name}",
            f"Clipped AdamW, {name}; the peer has the default sizes",
            partial(_try_settings, *step),
            models or ["gpt2-124m"],
        )
        for name, step in steps.items()
    ]
