"""What the smaller formats, `in_backward` and `offload` save, and what they cost in time."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import schuss
from schuss._tools.bench import peers
from schuss._tools.bench.harness import (
    Peer,
    Race,
    Result,
    Row,
    Sweep,
    allocated,
    ceiling,
    megabytes,
    time_per_parameter,
)
from schuss._tools.bench.meters import Step, peak_bytes
from schuss._tools.bench.ours import clipped_adamw
from schuss._tools.bench.workloads import Workload

# A master, a state format, and the bytes per parameter that they may take.
_FORMATS = (("split", "fp32", 12.0), ("split8", "int8", 5.2), ("stochastic", "int8", 4.2))


def _stepped(workload: Workload, **options: Any) -> schuss.Optimizer:
    optimizer = schuss.AdamW(workload.parameters(torch.bfloat16), **peers.ADAMW, **options)
    optimizer.step()
    return optimizer


def _held_bytes(optimizer: schuss.Optimizer, device: torch.device) -> int:
    """The size of every allocation on `device` behind a weight or a state tensor."""
    tensors = [tensor for param, state in optimizer.state.items() for tensor in (param, *state.values())]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.device == device]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _bytes_per_parameter(workload: Workload) -> Iterator[Result]:
    for master, state_dtype, target in _FORMATS:
        held = _held_bytes(_stepped(workload, master=master, state_dtype=state_dtype), workload.device)
        # Rounded, since each tensor also has four bytes for its step count.
        yield Result(f"{master} and {state_dtype}", round(held / workload.elements, 2), "B", at_most=target)


def _transients(workload: Workload) -> Iterator[Result]:
    optimizer = _stepped(workload, master="split8", state_dtype="int8")
    yield allocated(optimizer.step, workload)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimizer.pt")
        torch.save(optimizer.state_dict(), path)
        saved = torch.load(path, map_location="cpu")
        yield allocated(lambda: torch.save(optimizer.state_dict(), path), workload, what="a save")
    yield allocated(lambda: optimizer.load_state_dict(saved), workload, what="a load")
    plain = optimizer.plain_state_dict()
    yield allocated(lambda: optimizer.load_state_dict(plain), workload, what="a load from fp32")


def _backward_peak(workload: Workload, in_backward: bool) -> int | None:
    """The loss has no activations to speak of, so that the peak is that of the gradients."""
    parameters = workload.parameters()
    optimizer = schuss.AdamW(parameters, **peers.ADAMW, in_backward=in_backward)

    def step() -> None:
        torch.stack([parameter.sum() for parameter in parameters]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return peak_bytes(step, workload.device)


def _in_backward(workload: Workload) -> Iterator[Result]:
    after, during = (_backward_peak(workload, in_backward) for in_backward in (False, True))
    if after is None or during is None:
        yield Result("share of the gradients saved", unit="%", at_least=50, note="not measurable here")
        return
    yield megabytes("peak, updating after backward", after)
    yield megabytes("peak, updating in backward", during)
    yield Result("share of the gradients saved", 100 * (after - during) / (4 * workload.elements), "%", 50)


def _offload(workload: Workload) -> Iterator[Result]:
    optimizer = _stepped(workload, offload=True, max_grad_norm=peers.MAX_GRAD_NORM)
    held = _held_bytes(optimizer, workload.device) / workload.elements
    yield Result("per parameter on the GPU", held, "B", at_most=2)
    yield time_per_parameter(optimizer.step, workload)


def _adamw_8bit(package: str, workload: Workload) -> Step:
    parameters = workload.parameters(torch.bfloat16)
    return peers.clipped(parameters, import_module(f"{package}.optim").AdamW8bit(parameters, **peers.ADAMW))


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    on_cpu = device.type == "cpu"

    def race(master: str, weight_bytes: Sequence[int], others: Sequence[Peer] = ()) -> Row:
        sweeps = (Sweep(read=[2]), Sweep(read=[2], rewritten=[*weight_bytes, 1, 1]))
        ours = partial(clipped_adamw, dtype=torch.bfloat16, master=master, state_dtype="int8")
        fused = Peer("fp32 clip_grad_norm_ + fused", peers.clip_and_fused, 1.5 if on_cpu else None)
        title = f"AdamW in bf16 with master={master}, int8 state and clipping"
        return Row(
            master,
            title,
            Race(ours, [fused, *others, ceiling(sweeps, device, None if on_cpu else 0.9)], sweeps),
        )

    eight_bit = [
        Peer(f"clip + {name} 8-bit", partial(_adamw_8bit, name), 3 if on_cpu else None, needs=name, slow=True)
        for name in ("bitsandbytes", "torchao")
    ]
    return [
        Row("bytes", "AdamW's bytes per parameter, with the bf16 weight", _bytes_per_parameter),
        Row("transient", "Memory beside the state, with split8 and int8", _transients),
        Row("in_backward", "Memory for gradients", _in_backward),
        *([] if on_cpu else [Row("offload", "AdamW in bf16 with clipping, offloaded", _offload)]),
        race("split8", [2, 1], eight_bit),
        race("stochastic", [2]),
    ]
