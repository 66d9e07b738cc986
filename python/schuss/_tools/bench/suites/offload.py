"""Whole iterations of a GPT whose optimizer is on the host, beside torchao's CPUOffloadOptimizer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from schuss._tools.bench import peers
from schuss._tools.bench.harness import Peer, Race, Row
from schuss._tools.bench.meters import Step
from schuss._tools.bench.ours import clipping_optimizer
from schuss._tools.bench.workloads import MODELS, Workload
from schuss._tools.demo.model import GPT, VOCABULARY

BATCH = (8, 1024)  # sequences, and their length
# torchao keeps its moments in the weights' dtype, and has no master weights. These take as many bytes.
_FORMATS: dict[torch.dtype, dict[str, str]] = {
    torch.float32: {},
    torch.bfloat16: {"master": "stochastic", "state_dtype": "bf16"},
}


def gpt(workload: Workload, dtype: torch.dtype) -> nn.Module:
    """The demo's, with the width and depth of the workload's model."""
    width = workload.shapes["tokens.weight"][1]
    layers = len({name.split(".")[1] for name in workload.shapes if name.startswith("blocks.")})
    return GPT(width=width, layers=layers, heads=width // 64).to(workload.device, dtype)


def _iteration(model: nn.Module, update: Step, workload: Workload) -> Step:
    tokens = workload.tokens(VOCABULARY, BATCH[0], BATCH[1] + 1)

    def iterate() -> None:
        with torch.autocast(workload.device.type, torch.bfloat16):
            loss = model(tokens)
        loss.backward()
        update()
        model.zero_grad()

    return iterate


def ours(workload: Workload, dtype: torch.dtype, offload: bool | str = "overlap") -> Step:
    model = gpt(workload, dtype)
    optimizer = clipping_optimizer(model.parameters(), offload=offload, **_FORMATS[dtype])
    return _iteration(model, optimizer.step, workload)


def torchao(workload: Workload, dtype: torch.dtype, clips: bool = True) -> Step:
    from torchao.optim import CPUOffloadOptimizer

    model = gpt(workload, dtype)
    optimizer: Any = CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, **peers.ADAMW)
    # Its hooks have copied the gradients by the end of backward, so clipping those on the GPU does nothing.
    stepped: list[Tensor] = [param for group in optimizer.param_groups for param in group["params"]]

    def update() -> None:
        if clips:
            optimizer.stream.synchronize()
            clip_grad_norm_(stepped, peers.MAX_GRAD_NORM, foreach=True)
        optimizer.step()

    return _iteration(model, update, workload)


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    def row(name: str, dtype: torch.dtype) -> Row:
        others = [
            Peer("torchao with clipping", partial(torchao, dtype=dtype), 1, needs="torchao"),
            Peer("torchao without clipping", partial(torchao, dtype=dtype, clips=False), needs="torchao"),
            Peer("offload=True", partial(ours, dtype=dtype, offload=True)),
        ]
        return Row(
            f"offload_{name}",
            f"An iteration with {name} weights, clipping and offload='overlap'",
            Race(partial(ours, dtype=dtype), others, in_place=False),
            [model for model in models if "tokens.weight" in MODELS.get(model, {})] or ["gpt2-124m"],
        )

    return [row("fp32", torch.float32), row("bf16", torch.bfloat16)] if device.type == "cuda" else []
