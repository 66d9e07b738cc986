"""A process group for ranks that each have an emulated GPU. Importing this registers it as "emulated_nccl".

Like NCCL it takes only CUDA tensors, and no int16. A collective sees what the current stream has been given
and nothing of other streams, so a missing wait gives wrong numbers. gloo carries the bytes.
"""

import os

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future


def _done(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _reduced(everyone, options):
    op, stacked = options.reduceOp, torch.stack(everyone)
    if op == dist.ReduceOp.MAX or op == dist.ReduceOp.MIN:
        return stacked.amax(0) if op == dist.ReduceOp.MAX else stacked.amin(0)
    return {dist.ReduceOp.SUM: stacked.sum, dist.ReduceOp.AVG: stacked.mean}[op.op](0)


def _fill(target, values):
    target.detach().copy_(values.view(target.shape))
    return _done([target])


class EmulatedNccl(dist.ProcessGroup):
    _device_types = (torch.device("cuda"),)

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "emulated_nccl"

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def _on_host(self, tensor):
        if not tensor.is_cuda or tensor.dtype == torch.int16:
            raise RuntimeError(f"NCCL cannot send {tensor.dtype} on {tensor.device}")
        return tensor.detach().cpu().flatten()

    def _everyones(self, tensor):
        own = self._on_host(tensor)
        everyone = [torch.empty_like(own) for _ in range(self.size())]
        self._gloo.allgather([everyone], [own]).wait()
        return everyone

    def barrier(self, *_, **__):
        return self._gloo.barrier()

    def broadcast(self, tensors, options):
        return _fill(tensors[0], self._everyones(tensors[0])[options.rootRank])

    def allreduce(self, tensors, options):
        return _fill(tensors[0], _reduced(self._everyones(tensors[0]), options))

    def allgather(self, outputs, inputs, *_):
        for output, values in zip(outputs[0], self._everyones(inputs[0]), strict=True):
            _fill(output, values)
        return _done(outputs)

    def gather(self, outputs, inputs, options):
        for output, values in zip(outputs[0] if outputs else (), self._everyones(inputs[0]), strict=False):
            _fill(output, values)
        return _done(outputs)

    def scatter(self, outputs, inputs, options):
        rows = torch.stack(inputs[0] if inputs else outputs * self.size())
        return _fill(outputs[0], self._everyones(rows)[options.rootRank].view(rows.shape)[self.rank()])

    def all_gather_single(self, output, tensor, *_):
        return _fill(output, torch.cat(self._everyones(tensor)))

    def all_gather_single_coalesced(self, outputs, tensors, *_):
        for output, tensor in zip(outputs, tensors, strict=True):
            self.all_gather_single(output, tensor)
        return _done(outputs)

    def reduce_scatter_single(self, output, tensor, options):
        return _fill(output, _reduced(self._everyones(tensor), options).view(self.size(), -1)[self.rank()])

    def all_to_all_single(self, output, tensor, output_sizes, input_sizes, *_):
        arrived = self._on_host(output)
        self._gloo.alltoall_base(arrived, self._on_host(tensor), output_sizes, input_sizes).wait()
        return _fill(output, arrived)


os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # The flight recorder takes no group that is written in Python.
dist.Backend.register_backend("emulated_nccl", EmulatedNccl, devices=["cuda"])
