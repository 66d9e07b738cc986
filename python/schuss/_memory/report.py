"""A plan's memory beside torch's AdamW, and what each other choice would change."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from schuss._memory.footprint import Footprint, Group, of_schuss, of_torch
from schuss._memory.tensors import Ranks, Weight
from schuss._step.optimizer import Optimizer
from schuss._text import table

# The groups that the recipe makes with these keywords over it. It raises ValueError if it cannot have them.
Replan = Callable[[Mapping[str, Any]], Sequence[Group]]

_MOST_RANKS = 1 << 24
_ROWS = {
    "weights": "weights",
    "gradients": "gradients",
    "masters": "master weights",
    "state": "optimizer state",
    "working": "working memory",
    "total": "total",
}


@dataclass(frozen=True)
class Choice:
    """One change. `keywords` go over the recipe; a change without any is made to the model's wrapper."""

    name: str
    keywords: dict[str, Any]
    footprint: Footprint


@dataclass(frozen=True)
class Memory:
    """What the fullest rank holds at its peak. Print it, or take `to_dict()` for the bytes."""

    _ranks: Ranks
    _own: Footprint
    _torch: dict[str, Footprint]  # by the type of the trained weights
    _choices: list[Choice]

    def to_dict(self) -> dict[str, Any]:
        choices = [
            {"name": one.name, "keywords": one.keywords, "saves": self._saves(one), **one.footprint.to_dict()}
            for one in self._choices
        ]
        return {
            "world_size": self._ranks.size,
            "fsdp": self._ranks.fsdp,
            "device": "cuda" if self._ranks.on_gpu else "cpu",
            "schuss": self._own.to_dict(),
            "torch_adamw": {dtype: footprint.to_dict() for dtype, footprint in self._torch.items()},
            "choices": choices,
        }

    def __str__(self) -> str:
        columns = {"schuss": self._own} | {f"torch AdamW, {name}": one for name, one in self._torch.items()}
        rows = _ROWS | ({"host": "in host memory"} if self._own.host else {})
        figures = [
            [title, *(_gigabytes(getattr(one, key)) for one in columns.values())]
            for key, title in rows.items()
        ]
        size, kind = self._ranks.size, "GPU" if self._ranks.on_gpu else "CPU"
        where = f"one {kind}" if size == 1 else f"the fullest of {size:,} {kind} ranks"
        lines = [f"Peak memory on {where}{' under FSDP2' if self._ranks.fsdp else ''}, without activations:"]
        lines += table([["GB", *columns], *figures], numbers_from=1)
        if narrow := [name for name in self._torch if name != "float32"]:
            lines.append(f"In {narrow[0]}, torch's AdamW has no master weights, and loses small updates.")
        choices = [
            [one.name, *map(_gigabytes, (one.footprint.total, self._saves(one), one.footprint.host))]
            for one in self._choices
        ]
        lines += [
            "",
            *table([["With one change", "total", "saves", "in host memory"], *choices], numbers_from=1),
        ]
        return "\n".join(lines)

    def _saves(self, choice: Choice) -> int:
        return self._own.total - choice.footprint.total


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.3f}" if size else "-"


def _check(groups: Sequence[Group], ranks: Ranks) -> None:
    """Raises what the optimizer would."""
    Optimizer([{**options, "params": [torch.empty(own[0].shape, device="meta")]} for options, own in groups])
    used = {key for options, _ in groups for key, value in options.items() if value}
    if ranks.fsdp and "shard" in used:
        raise ValueError(
            "FSDP2 shards the state as it does the weights. Leave 'shard' and 'reduce_grads' out."
        )
    if "in_backward" in used and ranks.size > 1 and not ranks.fsdp:
        raise ValueError("With several ranks, 'in_backward' needs FSDP2. Plan for that, or leave it out.")
    offloads = {bool(options.get("offload")) for options, _ in groups}
    if len(offloads) > 1 and (ranks.fsdp or "shard" in used):
        raise ValueError("With sharded state, 'offload' must be on for all groups or for none.")


def _changes(groups: Sequence[Group], ranks: Ranks) -> Iterator[tuple[dict[str, Any], Ranks]]:
    yield from (({"master": master}, ranks) for master in ("fp32", "split", "split8", "stochastic"))
    yield from (({"state_dtype": dtype}, ranks) for dtype in ("fp32", "bf16", "int8"))
    clips = any(options.get("max_grad_norm") is not None for options, _ in groups)
    yield {"in_backward": True} | ({"max_grad_norm": None} if clips else {}), ranks
    yield {"offload": True}, ranks
    if ranks.size > 1 and not ranks.fsdp:
        yield {}, replace(ranks, bucket_view=True)
        yield {"shard": True}, ranks
        yield from (({"reduce_grads": mode}, ranks) for mode in (True, "overlap", "overlap_and_free"))
        is_sharded = any(options.get("shard") for options, _ in groups)
        yield {"shard": False, "reduce_grads": False} if is_sharded else {}, replace(ranks, fsdp=True)


def _name(keywords: Mapping[str, Any], ranks: Ranks, before: Ranks) -> str:
    if ranks != before:
        return "FSDP2" if ranks.fsdp else "DDP's gradient_as_bucket_view=True"
    return ", ".join(f"{key}={value}" for key, value in keywords.items())


def report(weights: Sequence[Weight], replan: Replan, world_size: int, fsdp: bool, device: str) -> Memory:
    if type(world_size) is not int or not 1 <= world_size <= _MOST_RANKS:
        raise ValueError(f"The world size is {world_size!r}. Give a whole number from 1 to {_MOST_RANKS:,}.")
    if device not in ("cuda", "cpu"):
        raise ValueError(f"The device is {device!r}. Give 'cuda' or 'cpu'.")
    ranks = Ranks(world_size, fsdp, on_gpu=device == "cuda")
    groups = replan({})
    _check(groups, ranks)
    own = of_schuss(weights, groups, ranks)

    choices = []
    for keywords, other_ranks in _changes(groups, ranks):
        try:
            other_groups = replan(keywords)
            _check(other_groups, other_ranks)
        except ValueError:
            continue
        footprint = of_schuss(weights, other_groups, other_ranks)
        if footprint != own:
            choices.append(Choice(_name(keywords, other_ranks, ranks), keywords, footprint))

    widened = [replace(weight, dtype=torch.float32) if weight.trainable else weight for weight in weights]
    largest = max((weight for weight in weights if weight.trainable), key=lambda weight: weight.nbytes)
    peers = {"float32": widened, str(largest.dtype).removeprefix("torch."): weights}
    return Memory(ranks, own, {name: of_torch(them, groups, ranks) for name, them in peers.items()}, choices)
