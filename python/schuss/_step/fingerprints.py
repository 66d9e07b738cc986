"""Tells on its device whether a tensor's values have changed.

Version counters miss too much: a GradScaler's unscaling, foreach operators on DTensors, and writes through
`.data`. The sum of the bits shows the smallest change. It wraps around, so it can miss a change of all signs
or exponents, and those show in the least and the greatest value.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

Fingerprint = tuple[Tensor, ...]

_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}


def can_take(values: Tensor) -> bool:
    return values.layout == torch.strided and values.dtype in _BITS and values.numel() > 0


def take(values: Tensor) -> Fingerprint:
    """It does not wait for the device."""
    bits = values.resolve_neg().view(_BITS[values.dtype])
    return *torch.aminmax(values), bits.sum(dtype=bits.dtype)


def unchanged(before: Sequence[Fingerprint], now: Sequence[Tensor]) -> list[bool]:
    """For tensors on one device, with one wait."""
    if not now:
        return []
    figures = zip(zip(*before, strict=True), zip(*map(take, now), strict=True), strict=True)
    same = [torch.stack(old).isclose(torch.stack(new), 0, 0, equal_nan=True) for old, new in figures]
    return torch.stack(same).all(0).tolist()
