"""Converts a tensor that a user has assigned to a state entry, as in `state["exp_avg"] = zeros_like(p)`."""

import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from schuss._checkpoint.formats import scale_name, write_field

if TYPE_CHECKING:
    from schuss._step.driver import StandIn


@torch.no_grad()
def convert(stand_in: "StandIn", key: str, name: str) -> None:
    """Gives the entry its storage format. One that holds no such values stays, for the engine to refuse."""
    state = stand_in.driver.state[stand_in.param]
    specs = {spec.name: spec for spec in stand_in.specs()}
    spec, values = specs[key], stand_in.unwrap(state[key])
    if stand_in.shard is not None and values.shape == stand_in.param.shape and not spec.owned:
        values = stand_in.part(values)
    if list(values.shape) != spec.shape or spec.extent == "block":
        return
    if key == "weight_remainder" and values.is_floating_point():
        if values.any():
            warnings.warn(
                f"schuss: the '{key}' of {name} was cast to {values.dtype}, as torch's loader does, so its "
                "master weight starts again from the weight.",
                stacklevel=2,
            )
        state[key] = stand_in.allocate(spec)
        return
    if not values.is_floating_point():
        return
    if scale_name(key) in specs and _may_be_codes(values, state.get(scale_name(key))):
        raise ValueError(
            f"the 8-bit state '{key}' of {name} was replaced by {values.dtype} numbers that look like its "
            "codes. To edit 8-bit state, edit plain_state_dict() and load that."
        )
    converted = {part: stand_in.allocate(specs[part]) for part in (key, scale_name(key)) if part in specs}
    rule = stand_in.group.get("rule", stand_in.driver.rule)
    write_field(rule, key, [values], [stand_in.unwrap(entry) for entry in converted.values()])
    state.pop(scale_name(key), None)
    state.update(converted)


def _may_be_codes(values: Tensor, scales: Tensor | None) -> bool:
    """A cast or a product of the entry itself holds codes, which go up to 255, and not moments."""
    if scales is None or not values.any():
        return False
    return scales.is_floating_point() or bool(values.min() >= 0 and values.max() > 1)
