"""bf16 matrix products by way of fp32, on a CPU for which torch has no fast kernel."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor


def are_slow(device: torch.device) -> bool:
    """There they take dozens of times as long as in fp32, and would hide all else in an iteration."""
    return device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _widened(product: Callable[..., Tensor], *operands: Tensor, **scalars: Any) -> Tensor:
    # With `out` it is another operator, which still has torch's kernel.
    wide = product(*(operand.float() for operand in operands), **scalars, out=torch.empty(0))
    return wide.to(operands[0].dtype)


@contextmanager
def through_fp32() -> Iterator[None]:
    """Operands, results and what autograd saves stay bf16, and the sums are fp32, as on a GPU."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being replaced
            for name in ("mm", "addmm", "bmm"):
                library.impl(name, partial(_widened, getattr(torch, name)), "CPU")
        yield
    finally:
        library._destroy()
