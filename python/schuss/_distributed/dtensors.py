"""Handles a tensor that may be a DTensor, without importing that class."""

from torch import Tensor


def is_dtensor(value: object) -> bool:
    return hasattr(value, "device_mesh")


def local_tensor(tensor: Tensor) -> Tensor:
    """A DTensor's shard itself, which `to_local` would wrap for autograd, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)
