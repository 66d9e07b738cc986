"""Finds tensors whose memory overlaps. The engine does so too, but cannot see behind a copied weight."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from schuss import _engine


def _extents(tensor: Tensor) -> Iterator[tuple[int, int]]:
    """From the first byte to past the last. All subclasses that hide their memory are taken to share it."""
    if _engine.is_plain(tensor):
        if tensor.numel():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            yield tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
    elif hasattr(tensor, "__tensor_flatten__"):
        for inner in (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]):
            yield from _extents(inner) if isinstance(inner, Tensor) else ()
    else:
        yield 0, 1


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The `id` of each tensor that may share memory with another."""
    found: set[int] = set()
    reach, reaching = 0, 0
    for start, end, own in sorted((*extent, id(tensor)) for tensor in tensors for extent in _extents(tensor)):
        if start < reach:
            found |= {own, reaching}
        reach, reaching = max((reach, reaching), (end, own))
    return found


def overlaps_itself(tensor: Tensor) -> bool:
    """As an expanded view or sliding windows do."""
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step < reach:
            return tensor.numel() > 0
        reach += (size - 1) * step
    return False
