"""The matrix rules on a model's hidden matrices. On a CPU that is one block's, as all blocks are alike."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from schuss._tools.bench.harness import Result, Row, Unavailable, compared, warmed_up
from schuss._tools.bench.meters import Step, mean_seconds
from schuss._tools.bench.workloads import Workload, gradients

_MUON: dict[str, Any] = {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.95}
_SOAP: dict[str, Any] = {"lr": 3e-3, "precondition_frequency": 10}
_PROJECTION: dict[str, Any] = {"rank": 128, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
_ABSOLUTE: dict[str, Any] = {"lr": 0.01, "relative_step": False, "scale_parameter": False}

Maker = Callable[[list[Tensor]], Step]


def matrices(workload: Workload) -> list[Tensor]:
    prefix = "blocks.0." if workload.device.type == "cpu" else "blocks."
    shapes = [shape for name, shape in workload.shapes.items() if name.startswith(prefix) and len(shape) == 2]
    parameters: list[Tensor] = [torch.nn.Parameter(workload.random(shape)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = workload.random(parameter.shape, seed=1)
    return parameters


def _stepper(path: str, options: dict[str, Any], group: dict[str, Any], parameters: list[Tensor]) -> Step:
    module, _, name = path.rpartition(".")
    step: Step = getattr(import_module(module), name)([{"params": parameters, **group}], **options).step
    return step


def plain_muon(dtype: torch.dtype, parameters: list[Tensor]) -> Step:
    """torch.optim.Muon's arithmetic in another type, with equal shapes stacked."""
    a, b, c = 3.4445, -4.775, 2.0315
    buffers = [torch.zeros_like(p) for p in parameters]

    @torch.no_grad()
    def step() -> None:
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = {}
        for p, g, buffer in zip(parameters, gradients(parameters), buffers, strict=True):
            direction = g.lerp(buffer.lerp_(g, 1 - _MUON["momentum"]), _MUON["momentum"])
            by_shape.setdefault(p.shape, []).append((p, direction))
        for (rows, columns), pairs in by_shape.items():
            x = torch.stack([direction.T if rows > columns else direction for _, direction in pairs])
            x = x.div_(x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
            for _ in range(5):
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
            rate = _MUON["lr"] * max(1, rows / columns) ** 0.5
            for (p, _), change in zip(pairs, x.mT if rows > columns else x, strict=True):
                p.mul_(1 - _MUON["lr"] * _MUON["weight_decay"]).sub_(change, alpha=rate)

    return step


def _fastest_type(device: torch.device) -> torch.dtype:
    side = 256 if device.type == "cpu" else 4096
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    squares = [torch.ones(side, side, dtype=dtype, device=device) for dtype in dtypes]
    seconds = mean_seconds([partial(torch.mm, x, x) for x in squares], device, 3)
    return dtypes[seconds.index(min(seconds))]


def _against(
    name: str, ours: Maker, theirs: Maker, workload: Workload, steps: int, at_least: float
) -> Result:
    own, other = mean_seconds([make(matrices(workload)) for make in (ours, theirs)], workload.device, steps)
    return compared(f"vs {name}", own, other, at_least)


def _muon(workload: Workload) -> Iterator[Result]:
    ours, theirs = (partial(_stepper, f"{package}.Muon", _MUON, {}) for package in ("schuss", "torch.optim"))
    dtype = _fastest_type(workload.device)
    name = f"the plain iteration in {str(dtype).removeprefix('torch.')}"
    yield _against(name, ours, partial(plain_muon, dtype), workload, 5, 1.3)
    emulated = dtype == torch.float32  # torch's works in bf16, and then takes minutes
    if emulated and workload.quick:
        yield Result("vs torch.optim.Muon", at_least=1.3, note="left out")
    else:
        yield _against("torch.optim.Muon", ours, theirs, workload, 1 if emulated else 5, 1.3)


def _package(
    name: str, path: str, options: dict[str, Any], group: dict[str, Any], period: int, workload: Workload
) -> Iterator[Result]:
    """The mean over one period, so that each side pays for one refresh."""
    package = path.partition(".")[0]
    ours, theirs = (partial(_stepper, cls, options, group) for cls in (f"schuss.{name}", path))
    try:
        warmed_up(lambda: theirs(matrices(Workload("tiny", workload.device))), package)
    except Unavailable as reason:
        yield Result(f"vs {package}", at_least=1, note=str(reason))
        return
    yield _against(package, ours, theirs, workload, period, 1)


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    def galore(name: str, options: dict[str, Any]) -> Row:
        period = _PROJECTION["update_proj_gap"]
        measure = partial(_package, name, f"galore_torch.{name}", options, _PROJECTION, period)
        return Row(name.lower(), f"{name} at rank {_PROJECTION['rank']}", measure)

    soap = partial(_package, "Soap", "pytorch_optimizer.SOAP", _SOAP, {}, _SOAP["precondition_frequency"])
    return [
        Row("muon", "Muon", _muon),
        Row("soap", "SOAP", soap),
        galore("GaLoreAdamW", {"lr": 0.01, "weight_decay": 0.1}),
        galore("GaLoreAdafactor", _ABSOLUTE),
    ]
