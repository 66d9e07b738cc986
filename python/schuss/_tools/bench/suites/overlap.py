"""Whole iterations of a small GPT under torchrun, with gradients reduced during backward."""

import gc
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from schuss._distributed.collectives import Axis, is_distributed
from schuss._tools.bench import peers
from schuss._tools.bench.harness import Contender, Result, Row, compared, megabytes
from schuss._tools.bench.meters import Step, largest_among_ranks, median_seconds, peak_bytes, unpooled_memory
from schuss._tools.bench.ours import clipping_optimizer
from schuss._tools.bench.workloads import Workload
from schuss._tools.demo.model import GPT, VOCABULARY
from schuss._tools.machine import now

# Width and layers.
_SIZES = {"tiny": (32, 1), "gpt-6m": (256, 8), "gpt-57m": (768, 8)}
_CONTEXT = 128
_MODES = ("overlap", "overlap_and_free")


def _model(workload: Workload) -> GPT:
    width, layers = _SIZES[workload.model]
    return GPT(width=width, layers=layers).to(workload.device)


def _windows(workload: Workload, tokens: int) -> Tensor:
    return workload.tokens(VOCABULARY, math.ceil(tokens / _CONTEXT), 1 + min(tokens, _CONTEXT), Axis().rank)


def _iteration(model: nn.Module, windows: Tensor, step: Step) -> Step:
    def iteration() -> None:
        model(windows).backward()
        step()
        model.zero_grad()

    return iteration


def _ours(workload: Workload, *, tokens: int, **options: Any) -> Step:
    model = _model(workload)
    optimizer = clipping_optimizer(model.parameters(), **options)
    return _iteration(model, _windows(workload, tokens), optimizer.step)


def _ddp_and_zero(workload: Workload, *, tokens: int, views: bool) -> Step:
    model = _model(workload)
    step = peers.clipped_zero_redundancy(list(model.parameters()), views=views)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=views)
    return _iteration(wrapped, _windows(workload, tokens), step)


def _peak(name: str, step: Step, workload: Workload, at_most: float | None = None) -> Result:
    gc.collect()
    with unpooled_memory():
        size = peak_bytes(step, workload.device)
    return megabytes(name, None if size is None else largest_among_ranks(size), at_most)


def _whole_run(make: Contender, workload: Workload) -> None:
    iteration = make(workload)
    for _ in range(2):
        iteration()


def _loopback(workload: Workload) -> Iterator[Result]:
    """Few tokens, so that the reduction and the step are a good part of an iteration."""
    ours = {f"reduce_grads={mode}": partial(_ours, tokens=128, reduce_grads=mode) for mode in (*_MODES, True)}
    theirs = {
        "DDP + ZeroRedundancyOptimizer + clip": partial(_ddp_and_zero, tokens=128, views=False),
        "the same with bucket views": partial(_ddp_and_zero, tokens=128, views=True),
    }
    contenders = ours | theirs
    iterations = [make(workload) for make in contenders.values()]
    times = dict(zip(contenders, median_seconds(iterations, workload.device, workload.seconds), strict=True))
    del iterations
    for own, peer in itertools.product(ours, theirs):
        yield compared(f"{own} vs {peer}", times[own], times[peer], None if own.endswith("True") else 1)


def _memory(workload: Workload) -> Iterator[Result]:
    for mode in (*_MODES, True):
        run = partial(_whole_run, partial(_ours, tokens=128, reduce_grads=mode), workload)
        yield _peak(f"reduce_grads={mode}", run, workload)
    run = partial(_whole_run, partial(_ddp_and_zero, tokens=128, views=True), workload)
    yield _peak("DDP + ZeroRedundancyOptimizer + clip, with bucket views", run, workload)


def _backward_seconds(workload: Workload, tokens: int) -> float:
    model, windows, times = _model(workload), _windows(workload, tokens), []
    for _ in range(4):
        loss = model(windows)
        start = now(workload.device)
        loss.backward()
        times.append(now(workload.device) - start)
        model.zero_grad()
    return largest_among_ranks(statistics.median(times[1:]))


def _slow_link(workload: Workload) -> Iterator[Result]:
    from schuss._tools.bench.slow_link import slow_link

    tokens, ranks = 1024, Axis().size
    backward = _backward_seconds(workload, tokens)
    sent = sum(p.nbytes for p in _model(workload).parameters()) * (ranks - 1) / ranks
    link = slow_link(sent / backward)
    iterations = [_ours(workload, tokens=tokens, reduce_grads=mode, shard=link) for mode in (*_MODES, True)]
    *ours, plain = median_seconds(iterations, workload.device, workload.seconds)
    yield Result("backward, and so the reduction", 1e3 * backward, "ms")
    for mode, seconds in zip(_MODES, ours, strict=True):
        hidden = 100 * (plain - seconds) / backward
        yield Result(f"hidden by {mode}", hidden, "%", 70, schuss_ms=1e3 * seconds, peer_ms=1e3 * plain)


def _free(workload: Workload) -> Iterator[Result]:
    """With 4 tokens and the state made, what an iteration allocates is gradients and buckets."""
    from schuss._distributed.overlap import bucket_bytes

    sizes = [p.nbytes for p in _model(workload).parameters()]
    limit = sum(sizes) / Axis().size + 2 * bucket_bytes(sum(sizes) // 4) + max(sizes)
    yield megabytes("all gradients", sum(sizes))
    for mode, at_most in (("overlap", None), ("overlap_and_free", limit / 1e6)):
        with unpooled_memory():
            iteration = _ours(workload, tokens=4, reduce_grads=mode)
            iteration()
        yield _peak(f"peak on {Axis().size} ranks, {mode}", iteration, workload, at_most)


def _under_torchrun(measure: Callable[[Workload], Iterator[Result]], workload: Workload) -> Iterator[Result]:
    if is_distributed() and Axis().size > 1:
        yield from measure(workload)
    else:
        yield Result("on several ranks", note="start the benchmark with torchrun")


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    def row(key: str, title: str, measure: Callable[[Workload], Iterator[Result]], *sizes: str) -> Row:
        return Row(key, title, partial(_under_torchrun, measure), ["tiny"] if "tiny" in models else sizes)

    slow = row("slow_link", "Over a link on which reducing takes as long as backward", _slow_link, "gpt-6m")
    return [
        # Memory comes first: the other rows leave holes in the heap, which would fill and then stay resident.
        row("free", "Peak memory for gradients", _free, "gpt-57m"),
        row("rank_peak", "The fullest rank's peak memory, from building the model on", _memory, "gpt-57m"),
        row("loopback", "An iteration with AdamW and clipping", _loopback, "gpt-6m", "gpt-57m"),
        *([slow] if device.type == "cpu" else []),
    ]
