"""Drop-in classes for the matrix rules, each with its reference's arguments and defaults.

Further keywords are engine options, and `flatten`, `transposed`, `split_sizes` and `num_heads`, which say
what matrices a parameter consists of. A group may name another `rule`, such as "adamw".
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.optimizer import ParamsT

from schuss._rules.classes import Number, arguments
from schuss._step.optimizer import Optimizer

Coefficients = str | Sequence[float] | Sequence[Sequence[float]]


class Muon(Optimizer):
    """torch.optim.Muon. `row_equilibrate`, `renormalize` and `beta2` add the stages of nanochat's."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        self._setup(params, "muon", arguments(locals()))


class NorMuon(Optimizer):
    """The dion package's NorMuon, as OLMo-core uses it."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.01,
        mu: float = 0.95,
        muon_beta2: float = 0.95,
        weight_decay: float = 0.01,
        epsilon: float = 1e-8,
        nesterov: bool = False,
        adjust_lr: str | None = "rms_norm",
        **options: Any,
    ) -> None:
        self._setup(params, "normuon", arguments(locals()))


class Dion(Optimizer):
    """The dion package's Dion."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.01,
        mu: float = 0.95,
        weight_decay: float = 0.01,
        epsilon: float = 1e-8,
        rank_fraction: float = 1.0,
        rank_multiple_of: int = 1,
        **options: Any,
    ) -> None:
        self._setup(params, "dion", arguments(locals()))


class Dion2(Optimizer):
    """The dion package's Dion2. It chooses among all rows of a matrix, however that is sharded."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.01,
        fraction: float = 0.25,
        ef_decay: float = 0.95,
        weight_decay: float = 0.01,
        epsilon: float = 1e-8,
        adjust_lr: str | None = "spectral_norm",
        **options: Any,
    ) -> None:
        self._setup(params, "dion2", arguments(locals()))


class Shampoo(Optimizer):
    """Distributed Shampoo. For Adam grafting, `grafting_config` is a dict with "beta2" and "epsilon"."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.01,
        betas: tuple[float, float] = (0.9, 1.0),
        epsilon: float = 1e-12,
        weight_decay: float = 0.0,
        *,
        max_preconditioner_dim: int = 1024,
        precondition_frequency: int = 1,
        start_preconditioning_step: int = -1,
        use_bias_correction: bool = True,
        use_decoupled_weight_decay: bool = True,
        grafting_config: Mapping[str, float] | None = None,
        use_merge_dims: bool = True,
        **options: Any,
    ) -> None:
        self._setup(params, "shampoo", arguments(locals()))


class Soap(Optimizer):
    """SOAP, as its authors wrote it. The first step only finds the bases, and changes no weight."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float = -1,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        normalize_grads: bool = False,
        *,
        correct_bias: bool = True,
        **options: Any,
    ) -> None:
        self._setup(params, "soap", arguments(locals()))


class GaLoreAdamW(Optimizer):
    """galore-torch's GaLoreAdamW. Groups with a `rank` are projected, and at least one must have it."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        **options: Any,
    ) -> None:
        self._setup(params, "galore_adamw", arguments(locals()))


class GaLoreAdafactor(Optimizer):
    """galore-torch's GaLoreAdafactor. Groups with a `rank` are projected, and at least one must have it."""

    def __init__(
        self,
        params: ParamsT,
        lr: Number | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Any,
    ) -> None:
        self._setup(params, "galore_adafactor", arguments(locals()))
