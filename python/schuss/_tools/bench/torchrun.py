"""The benchmark as one of torchrun's processes."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

import torch
import torch.distributed as dist

from schuss._tools.machine import choose_device


def is_under_torchrun() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Yields this rank's own device of that kind. Only the first rank prints."""
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        with redirect_stdout(io.StringIO()) if dist.get_rank() else nullcontext():
            yield device
    finally:
        dist.destroy_process_group()
