"""Loads one parameter's state, from any storage format into the one that its group asks for."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from schuss import _engine
from schuss._checkpoint import formats as _formats
from schuss._checkpoint.formats import FP32_REMAINDER, MASTERS, BnbMoment, scale_name
from schuss._step.driver import Group, StandIn, owned_keys
from schuss._step.matrix_functions import specs_for

MODIFIER_STATE = ("ema_params", "ema_started", "hyperball_R")
# What the engine starts afresh without harm, where a checkpoint lacks it.
OPTIONAL = (*MASTERS, "grad_norm_exp_avg", *MODIFIER_STATE)


def is_number(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and tensor.layout == torch.strided and not tensor.is_meta


class Load:
    """Checks saved entries when it is made, and changes nothing before `install`."""

    def __init__(self, stand_in: StandIn, saved: Mapping[str, Any], saved_group: Group, name: str) -> None:
        self.stand_in, self._name = stand_in, name
        self._specs = {spec.name: spec for spec in specs_for(stand_in, saved)}
        moments = [
            key for key, spec in self._specs.items() if spec.extent == "element" and key not in OPTIONAL
        ]
        saved = _formats.from_bitsandbytes(saved, moments, name)
        if isinstance(saved.get(FP32_REMAINDER), Tensor):
            saved["weight_remainder"] = saved.pop(FP32_REMAINDER).int()
        elsewhere = set() if stand_in.is_owner else owned_keys(stand_in.specs())
        self._specs = {key: spec for key, spec in self._specs.items() if key not in elsewhere}
        # Without its option, a modifier's state would only grow stale.
        dropped = elsewhere | (set(MODIFIER_STATE) - self._specs.keys())
        self._entries = {
            key: value for key, value in saved.items() if value is not None and key not in dropped
        }
        if "ema_params" in self._entries:
            self._entries.setdefault("ema_started", torch.ones((), dtype=torch.float32, device="cpu"))
        self.is_counted = "step" in self._entries or not saved_group.keys().isdisjoint(("step", "k"))
        self.step = self._read_step(saved_group)
        self._entries["step"] = torch.tensor(self.step, dtype=torch.float32, device="cpu")

        # For each tensor to write, the saved ones that it is made from. Scales go with their values.
        self._sources: dict[str, list[str]] = {}
        for key, spec in self._specs.items():
            if key in MASTERS:
                self._check_master(spec)
            elif spec.extent != "block":
                self._check(spec)

    def _read_step(self, saved_group: Group) -> int:
        """Some references count per group, and SGD's not at all: there, any state means one step."""
        step = self._entries.get(
            "step", saved_group.get("step", saved_group.get("k", min(1, len(self._entries))))
        )
        if isinstance(step, Tensor) and is_number(step):
            step = step.item()
        if not isinstance(step, int | float) or not 0 <= step < 2**53:
            raise ValueError(f"the saved 'step' of {self._name} is {step!r}. It must be a count.")
        return int(step)

    def _saved(self, key: str, shape: Sequence[int]) -> Tensor:
        entry = self._entries.get(key)
        if entry is None:
            raise ValueError(
                f"the saved state of {self._name} lacks '{key}'. Load it into the rule that saved it."
            )
        if isinstance(entry, BnbMoment):
            entry = entry.codes
        shape = tuple(shape)
        if (
            not isinstance(entry, Tensor)
            or entry.layout != torch.strided
            or entry.is_meta
            or entry.shape != shape
        ):
            found = f"of shape {tuple(entry.shape)}" if isinstance(entry, Tensor) else type(entry).__name__
            raise ValueError(
                f"the saved '{key}' of {self._name} is {found}, but must be a dense tensor of shape {shape}. "
                "Check that the model and the order of its parameters are the same."
            )
        return entry

    def _check(self, spec: _engine.StateSpec) -> None:
        key, scales = spec.name, scale_name(spec.name)
        if spec.owned and self.step and key not in self._entries:
            raise ValueError(
                f"the saved state of {self._name} lacks '{key}'. Load it into the rule that saved it. If "
                "another rank owned that matrix, save with schuss.save_checkpoint or full_state_dict()."
            )
        if key not in self._entries and (key in OPTIONAL or self._entries.keys() <= {"step", *OPTIONAL}):
            return
        entry = self._saved(key, spec.shape)
        self._sources[key] = [key]
        if scales in self._entries and spec.extent == "element" and spec.shape:
            blocks = [*spec.shape[:-1], -(-spec.shape[-1] // _engine.BLOCK)]
            if (entry.dtype, self._saved(scales, blocks).dtype) != (torch.uint8, torch.int32):
                raise ValueError(
                    f"the saved 8-bit '{key}' of {self._name} or its scales were cast to another type, "
                    "as torch's loader does. Load the original checkpoint; torch needs a plain_state_dict()."
                )
            self._sources[key].append(scales)
        elif not entry.is_floating_point() and not isinstance(self._entries[key], BnbMoment):
            raise ValueError(
                f"the saved '{key}' of {self._name} is {entry.dtype}, but must be floating-point or "
                f"come with '{scales}'. Pass a whole state dict."
            )

    def _check_master(self, spec: _engine.StateSpec) -> None:
        # A remainder means nothing beside a weight that is not bf16.
        kinds = MASTERS if self.stand_in.param.dtype == torch.bfloat16 else [spec.name]
        key = next((key for key in (spec.name, *kinds) if key in self._entries), None)
        if key is None:
            return
        entry = self._saved(key, spec.shape)
        if entry.dtype in MASTERS[key] or (key == "master_weight" and entry.is_floating_point()):
            self._sources[spec.name] = [key]
        elif entry.is_floating_point():
            warnings.warn(
                f"schuss: the saved '{key}' of {self._name} was cast to {entry.dtype}, as torch's loader "
                "does, so its master weight starts again from the weight.",
                stacklevel=2,
            )
        else:
            raise ValueError(
                f"the saved '{key}' of {self._name} is {entry.dtype}, but must be {MASTERS[key][0]}."
            )

    def install(self) -> None:
        """Copies into the live tensors where they fit, so that the state is never held twice."""
        state = self.stand_in.driver.state
        state[self.stand_in.param] = self.build(state.pop(self.stand_in.param, {}))

    @torch.no_grad()
    def build(self, reusable: dict[str, Any]) -> dict[str, Any]:
        """The parameter's new state. Entries that the engine does not know are the user's, and are kept."""
        stand_in = self.stand_in
        used = {*MASTERS, *(key for keys in self._sources.values() for key in keys)}
        others = {key: value for key, value in self._entries.items() if key not in used and key != "step"}
        state = {"step": self._entries["step"], **tree_map_only(Tensor, self._beside_parameter, others)}
        for name, keys in self._sources.items():
            names = [key for key in (name, scale_name(name)) if key in self._specs]
            for key in names:
                old = reusable.pop(key, None)
                state[key] = old if self._fits(old, self._specs[key]) else stand_in.allocate(self._specs[key])
            target = [stand_in.unwrap(state[key]) for key in names]
            source = [self._entries[key] for key in keys]
            if name in MASTERS:
                _formats.write_master(stand_in.values(), source[0], target[0])
                continue
            if isinstance(source[0], BnbMoment):
                source = [source[0].decode()]
            _formats.write_field(stand_in.group.get("rule", stand_in.driver.rule), name, source, target)
        return state

    def _beside_parameter(self, entry: Tensor) -> Tensor:
        """As in torch, since the user's own code computes with it."""
        return entry if entry.is_meta else entry.to(self.stand_in.param.device)

    def _fits(self, entry: Any, spec: _engine.StateSpec) -> bool:
        if not isinstance(entry, Tensor):
            return False
        tensor = self.stand_in.unwrap(entry)
        wanted = (tuple(spec.shape), getattr(torch, spec.dtype), self.stand_in.weight.device)
        return (tensor.shape, tensor.dtype, tensor.device) == wanted and tensor.is_contiguous()
