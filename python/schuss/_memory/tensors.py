"""A model's weights and gradients on one rank, and what DDP, FSDP2 and autograd keep beside them."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from schuss._distributed.placements import share_of
from schuss._model import Inventory

_LAYER = re.compile(r".+?\.\d+\.")


@dataclass(frozen=True)
class Ranks:
    """How the model is spread: by FSDP2, or else by DDP."""

    size: int
    fsdp: bool
    on_gpu: bool
    bucket_view: bool = False  # DDP's gradient_as_bucket_view


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    trainable: bool
    tied: bool

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def layer(self) -> str:
        """The prefix of its numbered layer, such as "model.layers.3.", or "" outside the layers."""
        found = _LAYER.match(self.name)
        return found[0] if found else ""

    def part(self, ranks: int, dim: int = 0) -> Weight:
        """The first rank's part, which is the largest."""
        shape = (share_of(size, ranks) if i == dim else size for i, size in enumerate(self.shape))
        return replace(self, shape=tuple(shape))

    def local(self, ranks: Ranks) -> Weight:
        return self.part(ranks.size) if ranks.fsdp else self


def weights_of(inventory: Inventory) -> list[Weight]:
    """Each tensor once, under its first name."""
    described = inventory.described
    tied = {info.tied_to for info in described}
    return [
        Weight(info.name, tuple(info.shape), tensor.dtype, info.trainable, i in tied)
        for i, (info, tensor) in enumerate(zip(described, inventory.tensors, strict=True))
        if info.tied_to is None
    ]


def ddp_buckets(weights: Sequence[Weight], ranks: Ranks) -> int:
    """By default DDP keeps a second copy of every gradient."""
    has_copy = ranks.size > 1 and not ranks.fsdp and not ranks.bucket_view
    return sum(weight.nbytes for weight in weights if weight.trainable and has_copy)


def backward_bytes(weights: Sequence[Weight], ranks: Ranks) -> int:
    """What the end of the backward pass holds beside the finished gradients."""
    # Autograd adds the two gradients of a tied weight into a third tensor.
    summands = max((2 * weight.nbytes for weight in weights if weight.tied and weight.trainable), default=0)
    if not ranks.fsdp:
        return summands
    # fully_shard is taken to wrap each numbered layer, and then the whole model.
    gathered: Counter[str] = Counter()
    grads: Counter[str] = Counter()
    for weight in weights:
        gathered[weight.layer] += weight.nbytes
        grads[weight.layer] += weight.nbytes * weight.trainable
    rest, rest_grads = gathered.pop("", 0), grads.pop("", 0)
    layer, layer_grads = max(gathered.values(), default=0), max(grads.values(), default=0)
    # What follows the layers, such as the head, has its gradients before they do.
    first = next((i for i, weight in enumerate(weights) if weight.layer), 0)
    early = (w for i, w in enumerate(weights) if (i > first or w.tied) and not w.layer)
    head_grads = sum(weight.nbytes for weight in early if weight.trainable)
    # A layer and its gradients, while the next is being gathered and the last one's gradients reduced.
    in_layers = head_grads + 2 * layer + 2 * layer_grads
    return rest + max(in_layers, rest_grads + summands + layer_grads)


def gradients_at_once(weights: Sequence[Weight]) -> int:
    """The most that is alive of gradients which are freed as they finish. A module's come together."""
    by_module: Counter[str] = Counter()
    for weight in weights:
        by_module[weight.name.rpartition(".")[0]] += weight.nbytes
    return max(by_module.values(), default=0)
