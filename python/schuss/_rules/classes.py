"""Drop-in classes. Each has its reference's arguments, defaults and state names, and only picks a rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from schuss import _engine
from schuss._checkpoint import foreign
from schuss._step import groups as _groups
from schuss._step.optimizer import Optimizer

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


class Lamb(Optimizer):
    """apex's FusedLAMB, which clips by default. Further keywords are options of the rule or of the engine."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        **options: Any,
    ) -> None:
        options = arguments(locals())
        if options.pop("amsgrad"):
            raise ValueError("'amsgrad' is true, but LAMB has no such variant. Leave it out.")
        del options["set_grad_none"]
        self._setup(params, "lamb", options)
        self.defaults["set_grad_none"] = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)


class SophiaG(Optimizer):
    """The authors' SophiaG. Call `update_hessian` every tenth step. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[float, float] = (0.965, 0.99),
        rho: float = 0.04,
        weight_decay: float = 0.1,
        *,
        maximize: bool = False,
        capturable: bool = False,
        bs: float = 5120,
        **options: Any,
    ) -> None:
        self._setup(params, "sophiag", arguments(locals()))

    @torch.compiler.disable
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        bs: float | None = None,
        *,
        loss: Tensor | float | None = None,
        tokens: int | None = None,
    ) -> Any:
        """As `Optimizer.step`. `bs`, the number of tokens in a batch, replaces the groups' for this step."""
        groups = [group for group in self.param_groups if bs is not None and "bs" in group]
        if any(group.get("in_backward") and group["bs"] != bs for group in groups):
            raise ValueError(
                "step() gets 'bs' too late, since with 'in_backward' the weights are updated during the "
                "backward pass. Set the groups' 'bs' before that pass, and call step() without it."
            )
        result = self._evaluate(closure)
        replaced = [(group, group["bs"]) for group in groups]
        with _engine.Uninterrupted():
            try:
                for group, _ in replaced:
                    group["bs"] = bs
                self._step(loss, tokens)
            finally:
                for group, own in replaced:
                    group["bs"] = own
        return result


class AdamWScheduleFree(Optimizer):
    """schedulefree's AdamWScheduleFree. It starts in eval mode. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **options: Any,
    ) -> None:
        self._setup(params, "adamwschedulefree", {"train_mode": False, **arguments(locals())})


class SGDScheduleFree(Optimizer):
    """schedulefree's SGDScheduleFree. It starts in eval mode. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2,
        foreach: bool | None = True,
        **options: Any,
    ) -> None:
        self._setup(params, "sgdschedulefree", {"train_mode": False, **arguments(locals())})


_ADAFACTOR_EPS = (1e-30, 1e-3)


class Adafactor(Optimizer):
    """transformers' Adafactor. Further keywords are engine options.

    With `torch_form` it is torch.optim.Adafactor, whose defaults `lr` and `eps` then take. torch's `d` is
    `clip_threshold` here, and its `beta2_decay` is `decay_rate`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number | None = None,
        eps: tuple[float | None, float] = _ADAFACTOR_EPS,
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        *,
        torch_form: bool = False,
        **options: Any,
    ) -> None:
        options = arguments(locals())
        if torch_form:
            defaults = _groups.rule_defaults("torch.adafactor")
            options["lr"] = defaults["lr"] if lr is None else lr
            options["eps"] = defaults["eps"] if eps is _ADAFACTOR_EPS else foreign.torch_adafactor_eps(eps)
        self._setup(params, "adafactor", options)
