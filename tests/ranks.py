"""Runs a function on several ranks, and the small GPT that those tests train."""

import gc
import importlib
import io
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import schuss
from schuss._distributed import overlap
from schuss._tools.demo.model import GPT
from support import assert_same_bits

EMULATED = "SCHUSS_EMULATED_GPU" in os.environ
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PATIENCE = 180
# Importing these takes longer than any test, so ranks are forked from one process that has done it.
_PRELOADED = [
    *(
        "pytest",
        "torch._dynamo",
        "torch.distributed.tensor._ops",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
    ),
    *("schuss._build", "schuss._checkpoint.storage", "schuss._checkpoint.entries"),
    "schuss._tools.demo.model",
]


def _main(rank, world, backend, store, patience, pipe, function, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
    torch.set_num_threads(1)
    gc.freeze()  # A collection would copy every page of the process that this one is forked from.
    try:
        if backend == "nccl":
            torch.cuda.set_device(0 if EMULATED else rank)  # Each process emulates a GPU of its own.
            backend = importlib.import_module("emulated_nccl").__name__ if EMULATED else backend
        dist.init_process_group(backend, f"file://{store}", timedelta(seconds=patience), world, rank)
        function(*arguments)
        dist.barrier()
        pipe.send(None)
    except BaseException:
        pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")
    time.sleep(patience)  # until the others have reported too


@contextmanager
def started_ranks(world, function, *arguments, backend="gloo", patience=_PATIENCE):
    """A pipe for each rank, which gives its traceback or None. The ranks are killed afterwards."""
    context = multiprocessing.get_context("forkserver" if backend == "gloo" or EMULATED else "spawn")
    multiprocessing.set_forkserver_preload(_PRELOADED)
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if backend == "gloo" else {}  # CUDA does not survive a fork
    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, hidden, OMP_NUM_THREADS="1"):
        try:
            for rank in range(world):
                reader, writer = context.Pipe(duplex=False)
                setup = (rank, world, backend, f"{folder}/store", patience, writer, function, arguments)
                process = context.Process(target=_main, args=setup, daemon=True)
                process.start()
                writer.close()
                processes.append(process)
                pipes.append(reader)
            yield pipes
        finally:
            for process in processes:
                process.kill()
                process.join()


def on_ranks(world, function, *arguments, backend="gloo", patience=_PATIENCE):
    """Raises what the first rank to fail has raised. A rank that dies, or waits too long, fails too."""
    with started_ranks(world, function, *arguments, backend=backend, patience=patience) as pipes:
        while pipes:
            ready = wait(pipes, patience)
            assert ready, "the ranks hang"
            pipes.remove(ready[0])
            try:
                failure = ready[0].recv()
            except EOFError:
                raise ChildProcessError("a rank has died") from None
            assert failure is None, failure


def on_device_ranks(device, world, function, *arguments):
    """Under NCCL for "cuda", with fewer ranks if the machine has fewer GPUs."""
    if device == "cuda" and not EMULATED:
        world = min(world, torch.cuda.device_count())
    on_ranks(world, function, *arguments, backend="nccl" if device == "cuda" else "gloo")


def small_buckets(count=4):
    """On a rank: cuts a small model's overlapped reduction into about so many, and makes warnings errors."""
    overlap.SMALLEST_BUCKET_BYTES, overlap.FEWEST_BUCKETS = 64, count
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", FutureWarning)


@cache
def mesh_of(shape, names=None, device="cpu"):
    """Kept for as long as the rank lives, since a new mesh connects new process groups."""
    return init_device_mesh(device, shape, mesh_dim_names=names)


def gpt(dtype=torch.float32, device="cpu"):
    """Its vectors and matrices divide unevenly among 3 ranks, and `gain` leaves all but one rank empty."""
    model = GPT(width=40, layers=1, heads=2)
    model.gain = torch.nn.Parameter(torch.ones(1, 5))
    return model.to(device, dtype)


def spread(model, kind):
    """Shards a GPT in one of torch's ways, and returns the options that its optimizer needs."""
    world, device = dist.get_world_size() if dist.is_initialized() else 1, model.gain.device.type
    if kind in ("fsdp", "hsdp"):
        shape, names = ((world,), ("shard",)) if kind == "fsdp" else ((2, world // 2), ("replicate", "shard"))
        fully_shard(model, mesh=mesh_of(shape, names, device))
    if kind in ("tp", "fsdp+tp"):
        shape = (1, world) if kind == "tp" else (2, world // 2)
        mesh = mesh_of(shape, ("dp", "tp"), device)
        parallelize_module(model.blocks[0].mlp, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if kind == "fsdp+tp":
            fully_shard(model, mesh=mesh["dp"])
    return {"zero": {"shard": True}, "reduce": {"shard": True, "reduce_grads": True}}.get(kind, {})


def run(kind, dtype=torch.float32, device="cpu", **options):
    """A model and its optimizer. With the kind "one", they know of no other rank."""
    model = gpt(dtype, device)
    options = {"lr": 0.01, **spread(model, kind), **options}
    return model, schuss.Optimizer(model.named_parameters(), **options)


def placed_like(values, p):
    values = values.to(p.device, p.dtype)
    if not isinstance(p, DTensor):
        return values
    return distribute_tensor(values, p.device_mesh, p.placements, src_data_rank=None)


def on_mesh(values, dim=None):
    mesh = mesh_of((dist.get_world_size(),), device=values.device.type)
    placement = Replicate() if dim is None else Shard(dim)
    return torch.nn.Parameter(distribute_tensor(values, mesh, [placement], src_data_rank=None))


def give_gradients(opt, step):
    """The same whole gradients, whatever the sharding and the grouping. A tenth of their values are zero."""
    named = [pair for g in opt.param_groups for pair in zip(g["param_names"], g["params"], strict=True)]
    generator = torch.Generator().manual_seed(step)
    for _, p in sorted(named, key=lambda pair: pair[0]):
        values = torch.randn(p.shape, generator=generator)
        p.grad = placed_like(values * (values.abs() > 0.125) * (1 + step % 3), p)


def take_steps(opt, steps):
    for step in steps:
        give_gradients(opt, step)
        opt.step()
        opt.zero_grad()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


class _Pickler(pickle.Pickler):
    """torch pickles each tensor as an archive of its own, which takes longer than a step."""

    def reducer_override(self, value):
        if type(value) is not torch.Tensor:
            return NotImplemented
        data = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return _tensor_of, (data.numpy(), value.dtype, value.shape)


def _tensor_of(data, dtype, shape):
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)


def from_all_ranks(own, ranks=None):
    """Each rank's object, with its tensors on the CPU."""
    _Pickler(file := io.BytesIO()).dump(own)
    everyone = [None] * dist.get_world_size(ranks)
    dist.all_gather_object(everyone, file.getvalue(), ranks)
    return list(map(pickle.loads, everyone))


def everything(opt, ranks=None):
    """Whole weights and state by name, put together from what a checkpoint would be told of each part."""
    found = {}
    for group in opt.param_groups:
        for name, p in zip(group["param_names"], group["params"], strict=True):
            found |= {name: p, **{f"{name}/{key}": entry for key, entry in opt.state.get(p, {}).items()}}
    parts = {}
    for key, tensor in found.items():
        if isinstance(tensor, DTensor):
            parts[key] = tensor.__create_chunk_list__()[0].offsets, tensor._local_tensor.detach().cpu()
            found[key] = torch.empty(tensor.shape, dtype=tensor.dtype)
        else:
            found[key] = tensor.detach().to("cpu", copy=True)
    if parts:
        everyone = from_all_ranks(parts, ranks)
        # This rank's come last, so that replicas that differ give results that differ.
        for key, (offsets, part) in (pair for theirs in (*everyone, parts) for pair in theirs.items()):
            found[key][tuple(slice(a, a + n) for a, n in zip(offsets, part.shape, strict=True))] = part
    return found


def assert_same_on_all_ranks(tensors):
    assert_same_bits(tensors, from_all_ranks(tensors)[0])
