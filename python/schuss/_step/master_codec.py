"""Converts between fp32 values and a 16-bit weight with its master state, on the device where they are.

The codecs exist only inside the engine's sweeps. So each conversion is one step of SGD on private tensors,
with options that make its arithmetic exact. On a GPU that needs neither a copy to the host nor a wait.
Zeros are negative here, because only adding -0.0 leaves the sign of every zero as it is.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from schuss import _engine
from schuss._step.driver import Group, State, StepDriver


class MasterCodec:
    _rule = "sgd"  # With `param_groups` and `state`, this is all that a StepDriver reads of its optimizer.

    def __init__(self) -> None:
        self._engine = _engine.Engine(self._rule)
        self.param_groups: list[Group] = []
        self.state: State = defaultdict(dict)

    def decode(self, weight: Tensor, key: str, entry: Tensor, master: str) -> Tensor:
        """The first momentum is the gradient, which is zero, plus the decay, which is the master weight."""
        weight, entry = (
            t.to(entry.device, copy=True, memory_format=torch.contiguous_format) for t in (weight, entry)
        )
        options = {"lr": 0.0, "weight_decay": 1.0, "momentum": 0.5, "master": master}
        state = {key: entry, "momentum_buffer": torch.full_like(weight, -0.0, dtype=torch.float32)}
        return self._step(weight, torch.full_like(weight, -0.0), state, options)["momentum_buffer"]

    def encode(self, values: Tensor, dtype: torch.dtype, key: str, master: str) -> tuple[Tensor, Tensor]:
        """The weight, and its state entry `key`. The step adds the values to a weight of zero."""
        weight = torch.full(values.shape, -0.0, dtype=dtype, device=values.device)
        return weight, self._step(weight, values, {}, {"lr": 1.0, "maximize": True, "master": master})[key]

    def _step(
        self, weight: Tensor, grad: Tensor, state: dict[str, Tensor], options: Group
    ) -> dict[str, Tensor]:
        weight.main_grad = grad  # type: ignore[attr-defined]  # Unlike `grad`, it may have any dtype.
        self.param_groups = [{"params": [weight], "main_grad": True, **options}]
        self.state[weight] = state
        host: Any = self
        try:
            StepDriver(host).step(self._engine)
            return state
        finally:
            self.param_groups = []
            self.state.clear()
