"""The shapes of a model that the user names."""

import math
from pathlib import Path

import torch

from schuss._memory.tensors import weights_of
from schuss._model import Inventory
from schuss._tools.bench.workloads import MODELS, Shapes
from schuss._tools.machine import memory_bytes
from schuss._tools.weightless import weightless_model

# Our tensors and one peer's are alive together, and the peer with fp32 masters has most.
_BYTES_PER_ELEMENT = 36


def _room(device: torch.device) -> int:
    return int((0.9 if device.type == "cuda" else 0.5) * memory_bytes(device))


def shapes_of(name: str, device: torch.device) -> Shapes:
    """Prints how many tensors there are. A model that is too large loses its last layers."""
    if "/" not in name and not Path(name).is_dir():
        raise ValueError(
            f"There is no --model {name} here. Give a folder with a config.json, a name on the Hugging Face "
            f"Hub such as openai-community/gpt2, or one of: {', '.join(MODELS)}."
        )
    weights = [weight for weight in weights_of(Inventory(weightless_model(name))) if weight.trainable]
    layers = list(dict.fromkeys(weight.layer for weight in weights if weight.layer))
    for count in range(len(layers), -1, -1):
        # Suites know the layers by the names that the built-in models have.
        kept = {"": ""} | {layer: f"blocks.{number}." for number, layer in enumerate(layers[:count])}
        shapes = {kept[w.layer] + w.name.removeprefix(w.layer): w.shape for w in weights if w.layer in kept}
        elements = sum(map(math.prod, shapes.values()))
        if _BYTES_PER_ELEMENT * elements <= _room(device):
            line = f"{name}: {len(shapes):,} tensors with {elements:,} parameters"
            if count < len(layers):
                share = elements / sum(weight.elements for weight in weights)
                line += f", which is {share:.0%} of it: {count} of its {len(layers)} layers fit beside a peer"
            print(f"{line}.")
            return shapes
    raise ValueError(f"--model {name} does not fit on {device} beside a peer, even without its layers.")
