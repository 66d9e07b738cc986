"""The host's time for a clipped AdamW step, which bounds how fast a step can be on a fast GPU.

The tensors have a few elements each, a torch scheduler moves the learning rate, and the gradients have other
addresses at each step. Times are the calling thread's CPU time, so they leave out any wait for the device.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore

import schuss
from schuss._distributed.collectives import Axis
from schuss._tools.bench import peers
from schuss._tools.bench.harness import Result, Row, compared
from schuss._tools.bench.ours import clipping_optimizer
from schuss._tools.bench.workloads import Workload, gradients

Sample = Callable[[], float]  # takes one step, and returns its seconds
Clock = Callable[[], float]

_FEWEST_ROUNDS = 9
_PEER = "vs clip_grad_norm_ + fused"


def _is_emulated() -> bool:
    """Under tests/cuda/emulate, where torch's own operators take far longer than on a GPU."""
    return "emulated_gpu" in sys.modules


def _median_seconds(samples: Sequence[Sample], workload: Workload) -> list[float]:
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + workload.seconds
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([sample() for sample in samples])
        if workload.device.type == "cuda":
            torch.cuda.synchronize(workload.device)
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _two_sets_of_gradients(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    return itertools.cycle([gradients(parameters), [grad.clone() for grad in gradients(parameters)]])


def _sampler(parameters: list[Tensor], *, ours: bool = True, clock: Clock = time.thread_time) -> Sample:
    optimizer = clipping_optimizer(parameters) if ours else peers.fused_adamw(parameters)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)
    step = optimizer.step if ours else peers.clipped(parameters, optimizer)
    grads = _two_sets_of_gradients(parameters)

    def sample() -> float:
        for parameter, grad in zip(parameters, next(grads), strict=True):
            parameter.grad = grad
        start = clock()
        step()
        seconds = clock() - start
        scheduler.step()
        return seconds

    sample()  # makes the state
    return sample


def _plain(workload: Workload) -> Iterator[Result]:
    sides = [True] if _is_emulated() else [True, False]
    samples = [_sampler(workload.parameters(), ours=ours) for ours in sides]
    ours, *theirs = _median_seconds(samples, workload)
    yield Result("a step", 1e3 * ours, "ms", at_most=0.4 if len(workload.shapes) <= 148 else None)
    yield from (compared(_PEER, ours, peer) for peer in theirs)


def _whole_step_on_the_cpu(workload: Workload) -> Iterator[Result]:
    workload = Workload(workload.model, torch.device("cpu"), workload.seconds)
    samples = [_sampler(workload.parameters(), ours=ours, clock=time.perf_counter) for ours in (True, False)]
    ours, theirs = _median_seconds(samples, workload)
    yield compared(_PEER, ours, theirs, at_least=6)


def _sharded(workload: Workload) -> Iterator[Result]:
    """On one rank. The plain step is timed before and after, with no process group."""
    collective = 0.0
    all_gather = Axis.all_gather

    def timed_all_gather(axis: Axis, own: Tensor, everyone: Tensor) -> None:
        nonlocal collective
        start = time.thread_time()
        all_gather(axis, own, everyone)
        collective += time.thread_time() - start

    plain = [_sampler(workload.parameters())]
    before = _median_seconds(plain, workload)
    dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        with patch.object(Axis, "all_gather", timed_all_gather):
            sample = _sampler(workload.fully_sharded(), clock=lambda: time.thread_time() - collective)
            (ours,) = _median_seconds([sample], workload)
    finally:
        dist.destroy_process_group()
    other = statistics.mean(before + _median_seconds(plain, workload))
    measure = "to plain tensors, less the collective"
    yield Result(measure, ours / other, at_most=2, schuss_ms=1e3 * ours, peer_ms=1e3 * other)


class _GiveGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.grads = grads
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(grad.detach() for grad in ctx.grads)


def _backward_sampler(parameters: list[Tensor], *, updates: bool) -> Sample:
    optimizer = schuss.AdamW(parameters, **peers.ADAMW, in_backward=updates)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)
    grads = _two_sets_of_gradients(parameters)
    optimizer.zero_grad()

    @torch.autograd.set_multithreading_enabled(False)  # or a GPU's hooks would run on another thread
    def sample() -> float:
        loss = _GiveGradients.apply(next(grads), *parameters)
        start = time.thread_time()
        loss.backward()
        if not updates:
            for parameter in parameters:
                parameter.grad = None
            return time.thread_time() - start
        optimizer.step()
        seconds = time.thread_time() - start
        scheduler.step()
        return seconds

    return sample


def _in_backward(workload: Workload) -> Iterator[Result]:
    samples = [_backward_sampler(workload.parameters(), updates=updates) for updates in (True, False)]
    ours, bare = _median_seconds(samples, workload)
    measure, each = "a parameter, beyond a bare backward", 1e6 * (ours - bare) / len(workload.shapes)
    yield Result(measure, each, "µs", at_most=30, schuss_ms=1e3 * ours, peer_ms=1e3 * bare)


def _upload(workload: Workload) -> Iterator[Result]:
    if not _is_emulated() or workload.device.type != "cuda":
        yield Result("a tensor", unit="B", at_most=32, note="only the emulated GPU counts bytes")
        return
    sample, counts = _sampler(workload.parameters()), import_module("emulated_gpu").counts
    sample()
    before = counts().uploaded_bytes
    sample()
    yield Result("a tensor", (counts().uploaded_bytes - before) / len(workload.shapes), "B", at_most=32)


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    both = models or ["148x8", "2000x8"]
    return [
        Row("host_plain", "Host time with plain tensors", _plain, both),
        Row("host_small", "The whole step on the CPU", _whole_step_on_the_cpu, models or ["2000x1024"]),
        Row("host_fsdp", "Host time under FSDP2", _sharded, both),
        Row("host_hooks", "Host time with in_backward", _in_backward, both),
        Row("host_upload", "Bytes uploaded in a step", _upload, both[-1:]),
    ]
