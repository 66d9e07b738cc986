"""The tensors that contenders step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

Shapes = dict[str, tuple[int, ...]]


def _gpt2(width: int, layers: int, vocabulary: int = 50257, context: int = 1024) -> Shapes:
    block: Shapes = {}
    linears = {"attn.qkv": (3, 1), "attn.out": (1, 1), "mlp.up": (4, 1), "mlp.down": (1, 4)}
    for name, (rows, columns) in linears.items():
        block |= {f"{name}.weight": (rows * width, columns * width), f"{name}.bias": (rows * width,)}
    for name in ("attn_norm", "mlp_norm"):
        block |= {f"{name}.weight": (width,), f"{name}.bias": (width,)}
    return {
        "tokens.weight": (vocabulary, width),
        "positions.weight": (context, width),
        **_stack(block, layers),
        "norm.weight": (width,),
        "norm.bias": (width,),
    }


def _llama(width: int, layers: int, key_width: int, hidden: int, vocabulary: int) -> Shapes:
    block: Shapes = {
        "attn.query.weight": (width, width),
        "attn.key.weight": (key_width, width),
        "attn.value.weight": (key_width, width),
        "attn.out.weight": (width, width),
        "mlp.gate.weight": (hidden, width),
        "mlp.up.weight": (hidden, width),
        "mlp.down.weight": (width, hidden),
        "attn_norm.weight": (width,),
        "mlp_norm.weight": (width,),
    }
    return {"tokens.weight": (vocabulary, width), **_stack(block, layers), "norm.weight": (width,)}


def _stack(block: Shapes, layers: int) -> Shapes:
    return {f"blocks.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}


MODELS: dict[str, Shapes] = {
    "tiny": _gpt2(width=64, layers=1, vocabulary=500, context=32),
    "gpt2-12m": _gpt2(width=192, layers=5),
    "distilgpt2": _gpt2(width=768, layers=6),
    "gpt2-124m": _gpt2(width=768, layers=12),
    "gpt2-700m": _gpt2(width=1280, layers=32),
    "llama-1b": _llama(width=2048, layers=16, key_width=512, hidden=8192, vocabulary=128256),
    "2000x1024": _stack({"weight": (1024,)}, layers=2000),
    "148x8": _stack({"weight": (8,)}, layers=148),
    "2000x8": _stack({"weight": (8,)}, layers=2000),
}


@cache
def _noise(device: torch.device, seed: int) -> Tensor:
    # The length is prime, so that no two rows of a matrix get the same values.
    return (0.02 * torch.randn(4_194_301, generator=torch.Generator().manual_seed(seed))).to(device)


@dataclass(frozen=True)
class Workload:
    """One model on one device, and how to measure on it."""

    model: str
    device: torch.device
    seconds: float = 0  # spent on each comparison, beyond its fewest rounds
    quick: bool = False  # leave out slow peers
    own_shapes: Shapes | None = field(default=None, compare=False)  # of a model that is not built in

    @property
    def shapes(self) -> Shapes:
        return self.own_shapes or MODELS[self.model]

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def random(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
        """Normal values, repeated from one block: drawing them all would take longer than the benchmark."""
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        noise = _noise(self.device, seed)
        for piece in tensor.view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)])
        return tensor

    def parameters(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """New parameters with gradients, in the order of `shapes`. Every contender gets the same values."""
        parameters: list[Tensor] = []
        for shape in self.shapes.values():
            parameters.append(torch.nn.Parameter(self.random(shape, dtype)))
            parameters[-1].grad = self.random(shape, dtype, seed=1)
        return parameters

    def flat(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """All weights in one buffer, and all gradients in another."""
        return self.random((self.elements,), dtype), self.random((self.elements,), dtype, seed=1)

    def fully_sharded(self) -> list[Tensor]:
        """New parameters with gradients, which FSDP2 has sharded over the default process group."""
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        model = torch.nn.Module()
        for number, shape in enumerate(self.shapes.values()):
            model.register_parameter(f"p{number}", torch.nn.Parameter(self.random(shape)))
        world: Any = torch.distributed.group.WORLD
        fully_shard(model, mesh=DeviceMesh.from_group(world, self.device.type))
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        return list(model.parameters())

    def tokens(self, vocabulary: int, sequences: int, length: int, seed: int = 0) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(vocabulary, (sequences, length), generator=generator).to(self.device)


def gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
