"""FullyShardedDataParallel (FSDP1) with `use_orig_params=True`.

It joins the parameters of a module into one vector and cuts that evenly, so each parameter appears as a flat
piece of itself, which on most ranks is empty. The engine takes the piece for a shard of the flattened tensor.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._flat_param import FlatParameter, FlatParamHandle
from torch.distributed.tensor import Shard
from torch.utils.weak import WeakIdKeyDictionary

from schuss._distributed.placements import Division
from schuss._distributed.rank_plan import LocalShard

_HANDLES = WeakIdKeyDictionary()  # for each parameter, a weak reference to its handle, and its position there


@dataclass(frozen=True)
class FlatShard(LocalShard):
    """Its state is plain vectors, as `FullyShardedDataParallel.optim_state_dict` expects."""

    unflattened: torch.Size

    def cut(self, whole: Tensor) -> Tensor:
        return super().cut(whole.reshape(-1))

    def wrap(self, part: Tensor) -> Any:
        return part

    @property
    def pieces(self) -> list[slice]:
        """Each rank's."""
        return list(self.divisions[0].boxes)


def _handle_of(param: Tensor) -> tuple[Any, int]:
    """Nothing leads from a parameter to FSDP's record of it, and an optimizer is given only parameters."""
    if isinstance(param, FlatParameter):
        raise ValueError(
            "FullyShardedDataParallel has merged the parameters of each module into one, so the optimizer "
            "cannot tell them apart. Wrap the model with use_orig_params=True, or use fully_shard."
        )
    if param not in _HANDLES or _HANDLES[param][0]() is None:
        handles: list[Any] = [found for found in gc.get_objects() if type(found) is FlatParamHandle]
        for handle in (handle for handle in handles if hasattr(handle, "flat_param")):
            for position, member in enumerate(handle.flat_param._params or ()):
                _HANDLES[member] = weakref.ref(handle), position
    reference, position = _HANDLES.get(param, (lambda: None, 0))
    if (handle := reference()) is None:
        raise ValueError(
            "the FullyShardedDataParallel that flattened a parameter cannot be found. Keep the wrapped model "
            "alive, and build the optimizer before any call of gc.freeze()."
        )
    return handle, position


def flat_shards(params: Iterable[Tensor]) -> dict[int, FlatShard]:
    """By `id`. With NO_SHARD, or on one rank, a parameter is whole as under DDP, and so is not among them."""
    shards, meshes = {}, {}
    for param in params:
        handle, position = _handle_of(param)
        flat, key = handle.flat_param, (handle.process_group, param.device.type)
        if flat._param_extensions[position] is not None:
            raise ValueError(
                "FullyShardedDataParallel has flattened a tensor-parallel parameter, whose norm would be "
                "taken of one slice. Use torch.distributed.fsdp.fully_shard."
            )
        if not handle.uses_sharded_strategy:
            continue
        if key not in meshes:
            meshes[key] = DeviceMesh.from_group(*key)
        ends = itertools.accumulate(flat._numels_with_padding)
        end = [end for end, pads in zip(ends, flat._is_padding_mask, strict=True) if not pads][position]
        length, share = flat._numels[position], flat._sharded_size.numel()
        cuts = [min(max(rank * share - end + length, 0), length) for rank in range(handle.world_size + 1)]
        runs = list(itertools.pairwise(cuts))
        division = Division([[range(*run)] for run in runs], [slice(*run) for run in runs], interleaved=False)
        shards[id(param)] = FlatShard(
            meshes[key], (Shard(0),), torch.Size([length]), {0: 0}, {0: division}, flat._shapes[position]
        )
    return shards


def reshard(params: Iterable[Tensor]) -> None:
    """Drops the gathered weights that FSDP keeps after a forward pass without a backward pass."""
    for handle in {_handle_of(param)[0] for param in params}:
        has_run = hasattr(handle.flat_param, "_full_param_padded")  # which the first forward pass makes
        if handle.uses_sharded_strategy and has_run and not handle.needs_unshard():
            handle.reshard(free_unsharded_flat_param=True)
            handle._prefetched = False
