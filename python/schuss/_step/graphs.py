"""A CUDA graph keeps addresses. This keeps the tensors behind them alive, and in their place over a load."""

from collections.abc import Iterable, Sequence
from numbers import Real

import torch
from torch import Tensor

from schuss._step.driver import Group, State


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check_loss_scale(scale: Tensor, groups: Sequence[Group]) -> None:
    if scale.is_cpu and is_capturing() and not isinstance(groups[0].get("loss_scale"), Real | None):
        raise ValueError(
            "the dynamic 'loss_scale' is on the CPU, so the CUDA graph being captured would never see it "
            "change. Run one step on the GPU, without 'offload', before the capture."
        )


def _number(lr: object) -> float | None:
    return float(lr) if isinstance(lr, Tensor | Real) else None


def _same_format(old: Tensor, new: object) -> bool:
    if not isinstance(new, Tensor):
        return False
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


class CapturedTensors:
    """The optimizer's tensors that a captured step reads or writes."""

    def __init__(self) -> None:
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._scalars: set[Tensor] = set()

    def add(
        self, groups: Sequence[Group], state: State, params: Iterable[Tensor], inputs: Iterable[object]
    ) -> None:
        """`inputs` are the step's loss, `grad_scale` and `found_inf`, as the user gave them."""
        rates = (group["lr"] for group in groups)
        self._scalars.update(scalar for scalar in (*inputs, *rates) if isinstance(scalar, Tensor))
        for param in params:
            entries = state.get(param, {}).items()
            self._state[param] = {key: entry for key, entry in entries if isinstance(entry, Tensor)}

    def check_load(self, live: Sequence[Group], saved: Sequence[Group]) -> None:
        """Groups that share a tensor `lr` cannot be given one each once a graph reads it."""
        first: dict[Tensor, int] = {}
        for number, (group, loaded) in enumerate(zip(live, saved, strict=True)):
            if group["lr"] not in self._scalars or "lr" in group.get("fixed_fields", ()):
                continue
            other = first.setdefault(group["lr"], number)
            if _number(loaded.get("lr", group["lr"])) != _number(saved[other].get("lr", group["lr"])):
                raise ValueError(
                    f"groups {other} and {number} have different 'lr' in the state dict, but share one "
                    "tensor in a CUDA graph. Give each group its own, or load before the capture."
                )

    @torch.no_grad()
    def restore(self, state: State) -> None:
        """Moves loaded state into the captured tensors. What was not loaded starts from zero, as always."""
        for param, captured in self._state.items():
            for key, old in captured.items():
                new = state.get(param, {}).get(key)
                if new is None and old.device == param.device:
                    state[param][key] = old.zero_()
                elif new is not old and _same_format(old, new):
                    state[param][key] = old.copy_(state[param][key])


@torch.no_grad()
def keep_tensor_rates(before: Sequence[Group], loaded: Sequence[Group]) -> None:
    """Puts each loaded `lr` into the tensor that its group had, which a scheduler or a graph may hold too."""
    values = [_number(new["lr"]) for new in loaded]
    filled: dict[Tensor, float] = {}
    for old, new, value in zip(before, loaded, values, strict=True):
        lr = old["lr"]
        if not isinstance(lr, Tensor) or not lr.is_floating_point() or value is None:
            continue
        if filled.setdefault(lr, value) != value:  # Groups shared it, and now differ.
            lr = lr.clone()
        new["lr"] = lr.fill_(value)
