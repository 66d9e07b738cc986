"""An optimizer config for OLMo-core's train modules. The manual is docs/pretraining-hosts.md."""

from dataclasses import dataclass, field
from typing import Any

from olmo_core.optim import INITIAL_LR_FIELD, OptimConfig, SkipStepAdamW, SkipStepOptimizer
from olmo_core.train.callbacks import Callback
from olmo_core.train.common import MetricMergeStrategy
from torch import Tensor, nn

from schuss import _engine
from schuss._build import build_as
from schuss._checkpoint import flattened
from schuss._checkpoint.callers import Purpose, find_caller, variables_of
from schuss._checkpoint.options import CLIPPING
from schuss._model import Inventory
from schuss._pretraining import check_options, last_step
from schuss._recipe import Recipe
from schuss._step.optimizer import Optimizer
from schuss.dialects import load_recipe

__all__ = ["MetricsCallback", "SchussConfig"]


class _Optimizer(Optimizer, SkipStepOptimizer):
    """The train module gives a SkipStepOptimizer the loss and its own gradient norm, and logs its skips."""

    # If the train module clips, only its norm shows a spike. Then the base class decides on skipping.
    _skips_by_host_norm = False

    def _step(self, loss: Tensor | float | None, tokens: int | None) -> None:
        for group in self.param_groups:
            if self.latest_grad_norm is not None and any(group.get(key) for key in CLIPPING):
                raise ValueError(
                    "The train module and the recipe both clip. Set the module's max_grad_norm to None."
                )
            if group.get("schedule") and group["lr"] not in (0, group.get(INITIAL_LR_FIELD)):
                raise ValueError(
                    "The train module's scheduler and the recipe's 'schedule' would both scale the learning "
                    "rate. Set one of them to None."
                )
        if self._skips_by_host_norm:
            self.found_inf = 1 - self.get_step_factor()
        super()._step(self.latest_loss if self.param_groups[0].get("skip_sigma") else loss, tokens)

    @property
    def step_skipped(self) -> Tensor:
        return last_step(self).skipped

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        if find_caller().purpose is not Purpose.TORCH_GET:
            return saved
        if load := variables_of("olmo_core", "state_dict_to_load"):
            return flattened.for_loading(saved, load["metadata"], "optim")
        if variables_of("olmo_core", "load_state_dict"):  # with strict=False
            saved = flattened.without_optional_state(saved)
        return flattened.for_saving(saved)


class _SkipStepAdamW(SkipStepAdamW):
    __init__ = SkipStepOptimizer.__init__


class _Adam(_Optimizer, _SkipStepAdamW):
    """BatchSizeSchedulerCallback rescales the rate only for the classes that it knows to be an Adam."""


@OptimConfig.register("schuss")
@dataclass
class SchussConfig(OptimConfig[Optimizer]):
    """Goes in the place of any `optim`. The step is fused, so `compile` changes nothing.

    Args:
        recipe: A dictionary. Anything else that `schuss.load_recipe` takes, such as one of OLMo-core's
            optimizer configs, is turned into one.
        lr: Replaces the recipe's.
    """

    recipe: dict[str, Any] = field(default_factory=dict)
    lr: float | None = None

    def __post_init__(self, *_: Any) -> None:
        self.recipe = load_recipe(self.recipe).to_dict()

    @classmethod
    def optimizer(cls) -> type[Optimizer]:
        return _Optimizer

    def build(self, model: nn.Module, strict: bool = True) -> Optimizer:
        options = (load_recipe(self) if strict else load_recipe(self, strict=False)).to_dict()
        clips = any(options.get(key) for key in CLIPPING)
        sigma = None if clips else options.pop("skip_sigma", None)
        cls = _Adam if _engine.rule_traits(options["rule"]).adam else _Optimizer
        optimizer = build_as(cls, Inventory(model), Recipe(options))
        check_options(optimizer, "OLMo-core")
        if getattr(model, "pp_enabled", False):
            _check_pipeline_stage(optimizer)
        if sigma:
            optimizer._skips_by_host_norm, optimizer.sigma_factor = True, sigma
            optimizer.rolling_interval_length = (_engine.engine_defaults() | options)["skip_window"]
        for group in optimizer.param_groups:
            group[INITIAL_LR_FIELD] = group["lr"]
            if "lr" in group.get("fixed_fields", ()):
                group["fixed_fields"] = [*group["fixed_fields"], INITIAL_LR_FIELD]
        optimizer.register_load_state_dict_pre_hook(flattened.restored)
        return optimizer


def _check_pipeline_stage(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if group.get("max_grad_norm") or group.get("skip_sigma"):
            raise ValueError(
                "Each pipeline stage has its own optimizer, which cannot see the model's gradient norm. Take "
                "the clipping out of the recipe, and give the train module a max_grad_norm."
            )
        if _engine.rule_traits(group["rule"]).global_sums:
            raise ValueError(
                f"Each pipeline stage has its own optimizer, but '{group['rule']}' needs sums over the whole "
                "model. Choose another rule."
            )


@dataclass
class MetricsCallback(Callback):
    """Logs the gradient norm that schuss took, under OLMo-core's name for it, and the other metrics."""

    def __post_init__(self) -> None:
        self._has_stepped = False  # `steps_to_skip` leaves steps out

    def pre_optim_step(self) -> None:
        self._has_stepped = True

    def post_train_batch(self) -> None:
        module: Any = self.trainer.train_module
        if not self._has_stepped:
            return
        self._has_stepped = False
        stages = getattr(module, "optimizers", None)  # of a pipeline, none of which has the whole norm
        for optimizer in stages or [module.optim]:
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    "MetricsCallback reports on schuss. Make the train module's optim a SchussConfig."
                )
            step = last_step(optimizer)
            figures: dict[str, Any] = {}
            # `metrics` waits for the device, as the trainer does whenever it collects.
            if step.has_metrics or self.step % self.trainer.metrics_collect_interval == 0:
                figures = optimizer.metrics()
                figures.pop("total_grad_norm", None)
            if step.grad_norm is not None and module.max_grad_norm is None and not stages:
                figures["total grad norm"] = step.grad_norm
            for name, value in figures.items():
                self.trainer.record_metric(name, value, None, "optim", MetricMergeStrategy.latest)
