"""A process group that behaves as if its ranks were joined by a slow link. gloo carries the bytes."""

import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

_BACKEND = "schuss_slow_link"


class _Delayed(dist.Work):
    def __init__(self, work: dist.Work, arrival: float) -> None:
        super().__init__()
        self._work, self._arrival = work, arrival

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        is_done = self._work.wait(timeout)
        time.sleep(max(0, self._arrival - time.perf_counter()))
        return is_done


class SlowLink(dist.ProcessGroup):
    """What a rank sends leaves in order, at `bytes_per_second`, and costs it no processor time."""

    bytes_per_second = float("inf")

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._free_at = 0.0

    def getBackendName(self) -> str:
        return _BACKEND

    @property
    def group_name(self) -> Any:
        return dist.distributed_c10d._world.pg_names[self]

    def _delayed(self, work: dist.Work, tensor: Tensor, trips: float) -> dist.Work:
        """A trip takes to each of the other ranks its share of the tensor."""
        sent = trips * tensor.nbytes * (self.size() - 1) / self.size()
        self._free_at = max(self._free_at, time.perf_counter()) + sent / self.bytes_per_second
        return _Delayed(work, self._free_at)

    def allreduce(self, tensors: list[Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        return self._delayed(self._gloo.allreduce(tensors, options), tensors[0], 2)

    def broadcast(self, tensors: list[Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        return self._delayed(self._gloo.broadcast(tensors, options), tensors[0], 1)

    def allgather(self, outputs: Any, inputs: list[Tensor], *_: Any) -> dist.Work:  # type: ignore[override]
        return self._delayed(self._gloo.allgather(outputs, inputs), inputs[0], self.size())

    def all_gather_single(self, output: Tensor, own: Tensor, *_: Any) -> dist.Work:
        return self._delayed(self._gloo._allgather_base(output, own), output, 1)

    def all_to_all_single(self, output: Tensor, table: Tensor, *_: Any) -> dist.Work:
        return self._delayed(self._gloo.alltoall_base(output, table, [], []), table, 1)

    # Their names in older versions of torch.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]


def slow_link(bytes_per_second: float) -> SlowLink:
    """A new group of all ranks."""
    dist.Backend.register_backend(_BACKEND, SlowLink, devices=["cpu"])
    group = dist.new_group(backend=_BACKEND)
    assert isinstance(group, SlowLink)
    group.bytes_per_second = bytes_per_second
    return group
