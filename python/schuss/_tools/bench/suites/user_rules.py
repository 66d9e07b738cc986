"""Rules written in Python, against the built-in one, timm and `torch.compile`."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import schuss
from schuss._tools.bench import peers
from schuss._tools.bench.compiled import compiled
from schuss._tools.bench.harness import Peer, Race, Result, Row
from schuss._tools.bench.meters import Step
from schuss._tools.bench.workloads import Workload

_STATE = {"exp_avg": "signed", "exp_avg_sq": "nonnegative"}
_LR = 1e-3


def python_adamw(
    g: Tensor, p: Tensor, s: Any, t: Any, *, betas: Any = (0.9, 0.999), eps: float = 1e-8
) -> Any:
    """In the built-in rule's order of operations, which gives its bits."""
    s.exp_avg = betas[0] * s.exp_avg + (1 - betas[0]) * g
    s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * (g * g)
    root = math.sqrt(1 - betas[1] ** t)
    return root / (1 - betas[0] ** t) * s.exp_avg / (s.exp_avg_sq.sqrt() + eps * root)


def python_adopt(
    g: Tensor, p: Tensor, s: Any, t: Any, *, betas: Any = (0.9, 0.9999), eps: float = 1e-6
) -> Any:
    """Without an `if`, at which `torch.compile` would break its graph."""
    limit, beta2 = (t - 1) ** 0.333, betas[1] * (t > 1)
    normalised = (g / s.exp_avg_sq.sqrt().clamp(min=eps)).clamp(-limit, limit)
    s.exp_avg = betas[0] * s.exp_avg + (1 - betas[0]) * normalised
    s.exp_avg_sq = beta2 * s.exp_avg_sq + (1 - beta2) * (g * g)
    return s.exp_avg


def _adamw(workload: Workload, *, in_python: bool, dtype: torch.dtype, **options: Any) -> Step:
    rule = schuss.rule(**_STATE)(python_adamw).__name__ if in_python else "adamw"
    step: Step = schuss.Optimizer(workload.parameters(dtype), rule, **peers.ADAMW, **options).step
    return step


def _adopt(workload: Workload) -> Step:
    rule = schuss.rule(**_STATE)(python_adopt).__name__
    step: Step = schuss.Optimizer(workload.parameters(), rule, lr=_LR, max_grad_norm=peers.MAX_GRAD_NORM).step
    return step


def _timm_adopt(workload: Workload) -> Step:
    from timm.optim.adopt import Adopt

    parameters = workload.parameters()
    step = peers.clipped(parameters, Adopt(parameters, lr=_LR))
    step()  # Its first step only sets the state.
    return step


def _compiled_adopt(workload: Workload) -> Step:
    """One kernel for all sizes, with the clip factor inside it."""

    def update(p: Tensor, g: Tensor, m: Tensor, v: Tensor, t: Tensor, factor: Tensor) -> None:
        state = SimpleNamespace(exp_avg=m, exp_avg_sq=v)
        p.sub_(_LR * python_adopt(g * factor, p, state, t))
        m.copy_(state.exp_avg)
        v.copy_(state.exp_avg_sq)

    kernel = compiled(update, dynamic=True)
    flat = [(p.detach().flatten(), p.grad.flatten()) for p in workload.parameters() if p.grad is not None]
    tensors = [(p.detach(), g.detach(), torch.zeros_like(p), torch.zeros_like(p)) for p, g in flat]
    tensors.sort(key=lambda own: -own[0].numel())  # The first size decides whether the kernel uses threads.
    count = torch.zeros((), device=workload.device)

    def step() -> None:
        count.add_(1)
        factor = peers.clip_factor(torch.nn.utils.get_total_norm([own[1] for own in tensors]))
        for own in tensors:
            kernel(*own, count, factor)

    return step


def print_first_use(contender: str, device: str) -> None:
    """In a process of its own: the seconds until the first step is done, less torch's start."""
    workload = Workload("tiny", torch.device(device))
    _adamw(workload, in_python=False, dtype=torch.float32)()
    start = time.perf_counter()
    {"schuss": _adopt, "torch": _compiled_adopt}[contender](workload)()
    print(time.perf_counter() - start)


def _first_use(workload: Workload) -> Iterator[Result]:
    def seconds(contender: str, cache: str) -> float:
        code = f"import {__name__} as suite; suite.print_first_use({contender!r}, {str(workload.device)!r})"
        environment = os.environ | {"SCHUSS_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", code], env=environment))

    with tempfile.TemporaryDirectory() as cache:
        for when, limit in (("first use", 10), ("from the cache", 0.2)):
            yield Result(when, seconds("schuss", cache), "s", at_most=limit)
            if not workload.quick:
                yield Result(f"torch.compile, {when}", seconds("torch", cache), "s")


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    def adamw(key: str, title: str, dtype: torch.dtype, **options: Any) -> Row:
        make: Callable[..., Step] = partial(_adamw, dtype=dtype, **options)
        built_in = Peer("the built-in rule", partial(make, in_python=False), 0.95)
        return Row(key, f"AdamW in Python, {title}", Race(partial(make, in_python=True), [built_in]))

    others = [
        Peer("timm", _timm_adopt, 4, needs="timm"),
        Peer("torch.compile", _compiled_adopt, 1, slow=True),
    ]
    return [
        adamw("python", "fp32", torch.float32),
        adamw("python-bf16", "bf16", torch.bfloat16),
        adamw("python-int8", "split8 + int8", torch.bfloat16, master="split8", state_dtype="int8"),
        Row("adopt", "ADOPT in Python, with clipping", Race(_adopt, others)),
        Row("first-use", "Compiling ADOPT", _first_use, ["tiny"]),
    ]
