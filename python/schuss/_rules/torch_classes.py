"""The rest of torch.optim, each class with the arguments, defaults and state names of torch's."""

from typing import Any

from torch.optim.optimizer import ParamsT

from schuss._rules.classes import Number, arguments
from schuss._step.optimizer import Optimizer


class Adagrad(Optimizer):
    """torch.optim.Adagrad. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.01,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        self._setup(params, "adagrad", arguments(locals()))


class RMSprop(Optimizer):
    """torch.optim.RMSprop. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._setup(params, "rmsprop", arguments(locals()))


class NAdam(Optimizer):
    """torch.optim.NAdam. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._setup(params, "nadam", arguments(locals()))


class RAdam(Optimizer):
    """torch.optim.RAdam. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._setup(params, "radam", arguments(locals()))


class Adamax(Optimizer):
    """torch.optim.Adamax. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.002,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        self._setup(params, "adamax", arguments(locals()))


class Adadelta(Optimizer):
    """torch.optim.Adadelta. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._setup(params, "adadelta", arguments(locals()))


class ASGD(Optimizer):
    """torch.optim.ASGD. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.01,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        self._setup(params, "asgd", arguments(locals()))


class Rprop(Optimizer):
    """torch.optim.Rprop. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.01,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._setup(params, "rprop", arguments(locals()))
