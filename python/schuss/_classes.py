"""Drop-in classes. Each has its reference's arguments, defaults and state names, and only picks a rule."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from schuss._optimizer import Optimizer

Number = float | Tensor


def arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """A constructor's `locals()` as options: its named arguments, then its further keywords."""
    named = {
        key: value for key, value in scope.items() if key not in ("self", "params", "options", "__class__")
    }
    if "rule" in scope["options"]:
        raise ValueError("'rule' is fixed by the class. Use schuss.Optimizer to choose one.")
    return {**named, **scope["options"]}


class SGD(Optimizer):
    """torch.optim.SGD. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        self._setup(params, "sgd", arguments(locals()))


class Adam(Optimizer):
    """torch.optim.Adam. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        self._setup(params, "adam", arguments(locals()))


class AdamW(Optimizer):
    """torch.optim.AdamW. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        self._setup(params, "adamw", {"decoupled_weight_decay": True, **arguments(locals())})


class Lion(Optimizer):
    """OLMo's LionW. Further keywords are engine options; with `metrics_every` it reports `update_cos_sim`."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        self._setup(params, "lion", arguments(locals()))
