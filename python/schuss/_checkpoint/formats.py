"""Reads a saved state tensor in whatever format it has, and writes it in the one that is wanted."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from schuss import _engine

# An int32 remainder holds the values of an int16 one.
MASTERS = {"weight_remainder": (torch.int16, torch.int8, torch.int32), "master_weight": (torch.float32,)}
# An int16 remainder's values as float32, for FSDP1, which gathers state of one dtype only.
FP32_REMAINDER = "weight_remainder_fp32"

_BNB_NESTED = "__bnb_optimizer_quant_state__"
_BNB_BLOCKS = (256, 2048)  # since release 0.44, and before


def scale_name(name: str) -> str:
    return f"{name}_scale"


def with_tensors_on_cpu(objects: Any) -> Any:
    """For what one rank pickles for all. A CUDA tensor would come back on the sender's GPU everywhere."""
    return tree_map_only(Tensor, lambda tensor: tensor if tensor.is_meta else tensor.detach().cpu(), objects)


def _on_cpu(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().contiguous()
    # One that is mapped from a file may start at any byte.
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


@contextmanager
def _written_on_cpu(targets: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    stand_ins = [
        t if t.is_cpu and t.is_contiguous() else torch.empty(t.shape, dtype=t.dtype, device="cpu")
        for t in targets
    ]
    yield stand_ins
    for target, stand_in in zip(targets, stand_ins, strict=True):
        if target is not stand_in:
            target.copy_(stand_in)


def write_field(rule: str, name: str, source: Sequence[Tensor], target: Sequence[Tensor]) -> None:
    """Each side is the values and, in the int8 format, their scales."""
    if len(source) == len(target):
        for written, read in zip(target, source, strict=True):
            written.copy_(read)
        return
    if len(source) == 1 and source[0].dtype != torch.bfloat16:
        source = [source[0].float()]
    with _written_on_cpu(target) as stand_ins:
        _engine.convert_field(rule, name, list(map(_on_cpu, source)), stand_ins)


def decoded(
    rule: str, name: str, codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The values of an 8-bit field, on the CPU."""
    values = torch.empty(codes.shape, dtype=dtype, device="cpu")
    write_field(rule, name, [codes, scales], [values])
    return values


def write_master(weight: Tensor, source: Tensor, target: Tensor) -> None:
    """Each side is a remainder or a whole master."""
    if source.dtype == torch.int32:
        source = source.to(torch.int16)
        # One that was 8-bit goes back without the weight, which torch's set_state_dict loads only later.
        if target.dtype == torch.int8 and not source.remainder(256).any():
            source = (source >> 8).to(torch.int8)
    if source.dtype == target.dtype or (source.is_floating_point() and target.is_floating_point()):
        target.copy_(source)
        return
    if source.is_floating_point():
        source = source.float()
    with _written_on_cpu([target]) as (stand_in,):
        _engine.convert_master(_on_cpu(weight), _on_cpu(source), stand_in)


@dataclass(frozen=True)
class BnbMoment:
    """bitsandbytes' 8 bits: an index into a table, times the largest magnitude in a flat block."""

    codes: Tensor
    table: Tensor
    largest: Tensor
    block: int

    def decode(self) -> Tensor:
        values = self.table.cpu().float()[self.codes.cpu().flatten().int()]
        values *= self.largest.cpu().repeat_interleave(self.block)[: len(values)]
        return values.view(self.codes.shape)


def is_bitsandbytes(entries: Mapping[str, Any]) -> bool:
    return "state1" in entries or _BNB_NESTED in entries


def _unstack(entries: dict[str, Any]) -> None:
    """AdEMAMix's `state1` is the fast and the slow average, of which the second becomes `state3`."""
    first, second = entries.get("state1"), entries.get("state2")
    if not isinstance(first, Tensor) or not isinstance(second, Tensor) or first.shape != (2, *second.shape):
        return
    entries["state1"], entries["state3"] = first
    if isinstance(largest := entries.get("absmax1"), Tensor) and largest.shape[:-1] == (2,):
        entries["absmax1"], entries["absmax3"] = largest
        entries["qmap3"] = entries.get("qmap1")


def from_bitsandbytes(saved: Mapping[str, Any], moments: Sequence[str], name: str) -> dict[str, Any]:
    """Gives `state1` and `state2` the names of the rule's moments. Any other state comes back as it is."""
    entries = dict(saved)
    if isinstance(entries.get(_BNB_NESTED), Mapping):
        entries.update(entries.pop(_BNB_NESTED))
    if "exp_avg_slow" in moments:
        _unstack(entries)
    count = sum(f"state{number}" in entries for number in (1, 2, 3))
    if not count:
        return entries
    if count != len(moments):
        raise ValueError(
            f"bitsandbytes saved {count} moments for {name}, but the rule keeps {len(moments)}. "
            "Load it into the rule that saved it."
        )
    for number, moment in enumerate(moments, start=1):
        codes, table, largest = (entries.pop(f"{key}{number}", None) for key in ("state", "qmap", "absmax"))
        entries[moment] = codes
        if not isinstance(codes, Tensor) or codes.dtype != torch.uint8:
            continue
        block = None
        if isinstance(table, Tensor) and table.shape == (256,) and isinstance(largest, Tensor):
            block = next(
                (size for size in _BNB_BLOCKS if largest.shape == (-(-codes.numel() // size),)), None
            )
        if block is None:
            raise ValueError(
                f"bitsandbytes' 'state{number}' of {name} lacks a 'qmap{number}' or an 'absmax{number}' "
                "that fits it. Only its blockwise 8-bit state loads."
            )
        entries[moment] = BnbMoment(codes, table, largest, block)
    return entries
