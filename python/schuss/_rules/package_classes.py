"""Drop-in classes for the rules of bitsandbytes, torch-optimi, prodigyopt and schedulefree's RAdam."""

import math
from typing import Any

from torch.optim.optimizer import ParamsT

from schuss._rules.classes import Number, arguments
from schuss._step.optimizer import Optimizer


class AdEMAMix(Optimizer):
    """bitsandbytes' AdEMAMix. `optim_bits=8` is `state_dtype="int8"`. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        options = arguments(locals())
        if options.pop("optim_bits") not in (8, 32):
            raise ValueError(f"'optim_bits' must be 8 or 32, but is {optim_bits!r}.")
        if options.pop("min_8bit_size") != 4096:
            raise ValueError("'min_8bit_size' is always 4096. Give a group its own 'state_dtype' instead.")
        if options.pop("is_paged"):
            raise ValueError("'is_paged' is not supported. To keep the state on the CPU, pass offload=True.")
        self._setup(params, "ademamix", {"state_dtype": "int8", **options} if optim_bits == 8 else options)


class StableAdamW(Optimizer):
    """torch-optimi's StableAdamW. Further keywords are engine options.

    A master weight takes the place of Kahan summation, so `kahan_sum=False` is `master="none"`.
    `gradient_release` is `in_backward`.
    """

    _KERNEL_CHOICES = ("foreach", "triton")

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        **options: Any,
    ) -> None:
        options = arguments(locals())
        if decouple_lr and max_lr is None:
            options["max_lr"] = float(lr)
        if options.pop("kahan_sum") is False:
            options.setdefault("master", "none")
        if options.pop("gradient_release"):
            options.setdefault("in_backward", True)
        self._setup(params, "stableadamw", options)


class Prodigy(Optimizer):
    """prodigyopt's Prodigy. `metrics()` has its estimate `d`. Further keywords are engine options."""

    _KERNEL_CHOICES = ("fsdp_in_use",)  # The sums take in the shards of other ranks in any case.

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Any,
    ) -> None:
        self._setup(params, "prodigy", arguments(locals()))


class RAdamScheduleFree(Optimizer):
    """schedulefree's RAdamScheduleFree. It starts in eval mode. Further keywords are engine options."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        silent_sgd_phase: bool = True,
        **options: Any,
    ) -> None:
        self._setup(params, "radamschedulefree", {"train_mode": False, **arguments(locals())})
