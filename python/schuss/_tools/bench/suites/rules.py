"""The other pointwise rules, each against its usual package and against its formula through torch.compile."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import count
from typing import Any

import torch
from torch import Tensor

from schuss._tools.bench import peers
from schuss._tools.bench.compiled import compiled
from schuss._tools.bench.harness import Contender, Peer, Race, Row, Sweep, ceiling
from schuss._tools.bench.meters import Step
from schuss._tools.bench.workloads import Workload, gradients

_SGD: dict[str, Any] = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0.1}
_SOPHIA: dict[str, Any] = {"lr": 1e-4, "betas": (0.965, 0.99), "rho": 0.04, "weight_decay": 0.1}
_SOPHIA_TOKENS = 5120
# As the transformers Trainer sets it up.
_ADAFACTOR: dict[str, Any] = {
    "lr": 1e-4,
    "weight_decay": 0.1,
    "relative_step": False,
    "scale_parameter": False,
}

# Each class's fp32 tensors of state with its default options. torch fuses only the first.
_TORCH_STATE = {
    "Adagrad": 1,
    "RMSprop": 1,
    "NAdam": 2,
    "RAdam": 2,
    "Adamax": 2,
    "Adadelta": 2,
    "ASGD": 1,
    "Rprop": 2,
}
# RAdam's first steps are cheaper than the rest.
_RADAM_SETTLES = 6


def _stepper(path: str, options: dict[str, Any], workload: Workload) -> Step:
    module, _, name = path.rpartition(".")
    optimizer = getattr(import_module(module), name)(workload.parameters(), **options)
    for prepare in ("train", "update_hessian"):
        getattr(optimizer, prepare, lambda: None)()
    step: Step = optimizer.step
    if name.startswith("RAdam"):
        parameters = optimizer.param_groups[0]["params"]
        grads = gradients(parameters)
        for _ in range(_RADAM_SETTLES):
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad.clone()  # schedulefree overwrites it
            step()
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
    return step


def _package(title: str, path: str, options: dict[str, Any], at_least: float | None = None) -> Peer:
    return Peer(title, partial(_stepper, path, options), at_least, needs=path.partition(".")[0])


def _compiled_sgd(workload: Workload) -> Step:
    def update(p: Tensor, g: Tensor, buffer: Tensor) -> None:
        buffer.mul_(_SGD["momentum"]).add_(g + _SGD["weight_decay"] * p)
        p.sub_(_SGD["lr"] * buffer)

    p, g = workload.flat()
    return partial(compiled(update), p, g, torch.zeros_like(p))


def _compiled_sophia(workload: Workload) -> Step:
    lr, (beta1, beta2) = _SOPHIA["lr"], _SOPHIA["betas"]

    def update(p: Tensor, g: Tensor, m: Tensor, h: Tensor) -> None:
        ratio = m.lerp_(g, 1 - beta1) / (_SOPHIA["rho"] * _SOPHIA_TOKENS * h + 1e-15)
        p.mul_(1 - lr * _SOPHIA["weight_decay"]).sub_(lr * ratio.clamp(-1, 1))

    p, g = workload.flat()
    return partial(compiled(update), p, g, torch.zeros_like(p), (1 - beta2) * g * g)


def _compiled_schedule_free(options: dict[str, Any], workload: Workload) -> Step:
    lr, (beta1, beta2) = options["lr"], options.get("betas") or (options["momentum"], 0)

    def update(y: Tensor, g: Tensor, z: Tensor, v: Tensor | None, scalars: Tensor) -> None:
        towards_z, debias = scalars
        if v is not None:
            g = g / ((debias * v.lerp_(g * g, 1 - beta2)).sqrt() + options["eps"])
        d = g + options["weight_decay"] * y
        y.add_(towards_z * (z - y) + lr * (beta1 * (1 - towards_z) - 1) * d)
        z.sub_(lr * d)

    y, g = workload.flat()
    kernel = partial(compiled(update), y, g, y.clone(), torch.zeros_like(y) if "betas" in options else None)
    return _counted(lambda t: kernel(torch.tensor([1 / t, 1 / (1 - beta2**t)], device=y.device)))


def _compiled_lamb(workload: Workload) -> Step:
    """Its norms are per tensor, so one kernel for any size runs over each tensor in turn."""
    o = peers.ADAMW

    def update(p: Tensor, g: Tensor, m: Tensor, v: Tensor, clip: Tensor, debias: Tensor) -> None:
        g = clip * g
        m.lerp_(g, 1 - o["betas"][0])
        v.lerp_(g * g, 1 - o["betas"][1])
        u = debias[0] * m / ((debias[1] * v).sqrt() + o["eps"]) + o["weight_decay"] * p
        sizes = p.norm(), u.norm()
        p.sub_(o["lr"] * torch.where((sizes[0] > 0) & (sizes[1] > 0), sizes[0] / sizes[1], 1.0) * u)

    parameters, kernel = workload.parameters(), compiled(update, dynamic=True)
    grads = gradients(parameters)
    tensors = [
        [tensor.flatten().detach() for tensor in (p, g, torch.zeros_like(p), torch.zeros_like(p))]
        for p, g in zip(parameters, grads, strict=True)
    ]

    def step(t: int) -> None:
        clip = peers.clip_factor(torch.nn.utils.get_total_norm(grads))
        debias = torch.tensor([1 / (1 - beta**t) for beta in o["betas"]], device=workload.device)
        for own in tensors:
            kernel(*own, clip, debias)

    return _counted(step)


def _compiled_adafactor(workload: Workload) -> Step:
    lr = _ADAFACTOR["lr"]

    def update(p: Tensor, g: Tensor, state: list[Tensor], take: Tensor) -> None:
        squares = g * g + 1e-30
        if p.ndim == 1:
            u = g * state[0].lerp_(squares, take).rsqrt()
        else:
            rows, columns = state[0].lerp_(squares.mean(1), take), state[1].lerp_(squares.mean(0), take)
            u = g * (rows / rows.mean()).rsqrt()[:, None] * columns.rsqrt()
        p.mul_(1 - lr * _ADAFACTOR["weight_decay"]).sub_(lr / u.square().mean().sqrt().clamp(min=1) * u)

    kernel = compiled(update, dynamic=True)
    tensors = [(p.detach(), p.grad, [p.new_zeros(side) for side in p.shape]) for p in workload.parameters()]

    def step(t: int) -> None:
        take = torch.tensor(t**-0.8, device=workload.device)
        for own in tensors:
            kernel(*own, take)

    return _counted(step)


def _counted(step: Callable[[int], object]) -> Step:
    steps = count(1)
    return lambda: step(next(steps))


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    def row(
        name: str, options: dict[str, Any], theirs: Peer, formula: Contender | None, *sweeps: Sweep
    ) -> Row:
        compiles = [Peer("torch.compile of the formula", formula, 1.0, slow=True)] if formula else []
        rivals = [theirs, *compiles, ceiling(sweeps, device, 1 / 1.1 if len(sweeps) == 1 else None)]
        return Row(name.lower(), name, Race(partial(_stepper, f"schuss.{name}", options), rivals, sweeps))

    def schedule_free(name: str, options: dict[str, Any], rewritten: list[int]) -> Row:
        theirs = _package("schedulefree, foreach", f"schedulefree.{name}", {**options, "foreach": True}, 2)
        return row(name, options, theirs, partial(_compiled_schedule_free, options), Sweep([4], rewritten))

    def from_torch(name: str, tensors: int) -> Row:
        kernel, at_least = ("fused", None) if name == "Adagrad" else ("foreach", 3)
        theirs = _package(f"torch {kernel}", f"torch.optim.{name}", {kernel: True}, at_least)
        return row(name, {}, theirs, None, Sweep([4], [4] * (1 + tensors)))

    def from_package(name: str, module: str, *sweeps: Sweep) -> Row:
        return row(name, {"lr": 1e-3}, _package(module, f"{module}.{name}", {"lr": 1e-3}), None, *sweeps)

    sgd = _package("torch fused", "torch.optim.SGD", {**_SGD, "fused": True}, 1)
    sophia = _package("sophia-opt", "sophia_opt.SophiaG", _SOPHIA)
    lamb = _package("timm", "timm.optim.Lamb", peers.ADAMW, 3)
    adafactor = _package("transformers", "transformers.optimization.Adafactor", _ADAFACTOR, 5)
    reading = Sweep([4])
    return [
        row("SGD", _SGD, sgd, _compiled_sgd, Sweep([4], [4, 4])),
        row("SophiaG", _SOPHIA, sophia, _compiled_sophia, Sweep([4, 4], [4, 4])),
        schedule_free("AdamWScheduleFree", peers.ADAMW, [4, 4, 4]),
        schedule_free("SGDScheduleFree", _SGD, [4, 4]),
        row("Lamb", peers.ADAMW, lamb, _compiled_lamb, reading, Sweep([4, 4], [4, 4]), Sweep([4, 4], [4])),
        row("Adafactor", _ADAFACTOR, adafactor, _compiled_adafactor, reading, reading, Sweep([4], [4])),
        *(from_torch(name, tensors) for name, tensors in _TORCH_STATE.items()),
        from_package("AdEMAMix", "bitsandbytes.optim", Sweep([4], [4, 4, 4, 4])),
        from_package("RAdamScheduleFree", "schedulefree", Sweep([4], [4, 4, 4])),
        from_package("StableAdamW", "optimi", Sweep([4], [4, 4]), Sweep([4, 4], [4])),
        from_package("Prodigy", "prodigyopt", Sweep([4, 4], [4, 4, 4, 4]), Sweep([4, 4], [4])),
    ]
