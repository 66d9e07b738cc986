"""Hugging Face's Trainer, with an optimizer made from a recipe. The manual is docs/hosts.md."""

import warnings
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from schuss._checkpoint import stock_trainer
from schuss._checkpoint.options import CLIPPING
from schuss._step.optimizer import Optimizer
from schuss._trainer_optimizer import build_for_trainer, sets_its_rate
from schuss.dialects import RecipeSource

__all__ = ["Trainer", "with_schuss"]

# Were one of these private methods renamed, ours would never be called, and nothing would show it.
for _name in (
    "_clip_grad_norm",
    "_get_grad_norm",
    "_finalize_training",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
):
    if not hasattr(transformers.Trainer, _name):
        raise ImportError(
            f"schuss.hf replaces Trainer.{_name}, which transformers {transformers.__version__} lacks. "
            "Install transformers 5.3 or later, or give the stock Trainer optimizer_cls_and_kwargs."
        )

_STOCK = "use transformers.Trainer with optimizer_cls_and_kwargs=(schuss.AdamW, {'lr': ...})"
# Ours take the place of a subclass's versions of these, or leave them nothing to do.
_REPLACED = ("create_optimizer", "get_optimizer_cls_and_kwargs", "_clip_grad_norm", "_get_grad_norm")


def _without_clipping(group: dict[str, Any]) -> dict[str, Any]:
    """The stock Trainer keeps its clipping out of checkpoints, so a resume takes it from the arguments."""
    return {key: value for key, value in group.items() if key not in CLIPPING}


class _NoScheduler(LambdaLR):
    """Trainer always has a scheduler. This one leaves every rate alone, even a rate of None."""

    def get_lr(self) -> list[float | Tensor]:
        return [group["lr"] for group in self.optimizer.param_groups]


class Trainer(transformers.Trainer):
    """transformers' Trainer, in which schuss clips, steps and reports the gradient norm.

    Args:
        recipe: Whatever `schuss.load_recipe` takes. What it leaves unsaid comes from the TrainingArguments.
    """

    # `with_schuss` puts this class before any other, so its own names are mangled or have "schuss" in them.
    _schuss: Optimizer | None = None  # `optimizer` is accelerate's wrapper around it
    __has_own_rate = False
    __loss: Tensor | float = 0.0  # summed over the micro-batches of the latest step
    __is_between_steps = True

    def __init__(self, *args: Any, recipe: RecipeSource | None = None, **keywords: Any) -> None:
        self.__recipe = recipe  # A subclass's constructor may already create the optimizer.
        super().__init__(*args, **keywords)
        self._init_schuss(recipe)

    def _init_schuss(self, recipe: RecipeSource | None) -> None:
        """All that a trainer needs if it was constructed as another class and then given this one."""
        self.__recipe = recipe
        given = (self.optimizer, self.lr_scheduler, self.optimizer_cls_and_kwargs)
        if self._schuss is None and any(value is not None for value in given):
            raise ValueError(
                "schuss.hf.Trainer builds its optimizer from 'recipe'. Leave 'optimizers' and "
                f"'optimizer_cls_and_kwargs' out, or {_STOCK}."
            )
        if self.is_deepspeed_enabled:
            raise ValueError(
                "With 'deepspeed', its engine clips and steps, so a recipe cannot be followed. Leave it out "
                f"and pass its config as 'recipe', which gives ZeRO-1. Otherwise {_STOCK}."
            )

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self.state.max_steps = num_training_steps
        super().create_optimizer_and_scheduler(num_training_steps)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        # Each run starts its schedule afresh, and a recipe's schedule is part of the optimizer.
        was_prepared = self.optimizer is not self._schuss
        if self.optimizer is None or (was_prepared and self.__has_own_rate):
            trained = self.model if model is None else model
            assert trained is not None
            self.optimizer = self._schuss = self.__build(trained)
        return self.optimizer

    def __build(self, model: nn.Module) -> Optimizer:
        optimizer, self.__has_own_rate = build_for_trainer(
            model,
            self.__recipe,
            self.args,
            self.state.max_steps or max(0, self.args.max_steps),
            self.get_decay_parameter_names(model),
            is_fsdp=self.is_fsdp_enabled,
        )
        for number, group in enumerate(optimizer.param_groups):
            self.__check_group(number, group)
        if optimizer.param_groups[0].get("skip_sigma"):
            optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {**kwargs, "loss": self.__loss}))
        return optimizer

    def __check_group(self, number: int, group: dict[str, Any]) -> None:
        if group.get("loss_scale"):
            raise ValueError(
                "Trainer does not multiply the loss by the recipe's 'loss_scale'. Set that to None, and for "
                "a loss scale pass fp16=True with float32 weights."
            )
        if group.get("in_backward") and self.accelerator.scaler is not None:
            raise ValueError("'in_backward' would update before fp16=True unscales. Use bf16=True.")
        if sets_its_rate(group) and not self.__has_own_rate:
            raise ValueError(
                f"Group {number} schedules its own learning rate, but 'lr_scheduler_type' would scale that "
                "too. Give the recipe a top-level 'schedule', or 'schedule: null' for none."
            )

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> LRScheduler:
        if self.__has_own_rate and self._schuss is not None:
            self.lr_scheduler = _NoScheduler(self._schuss, lambda _: 1.0)
        return super().create_scheduler(num_training_steps, optimizer)

    def training_step(self, model: nn.Module, *args: Any, **keywords: Any) -> Tensor:
        self.__check_optimizer_is_ours()
        if self._schuss is None:
            return super().training_step(model, *args, **keywords)
        with nullcontext() if self.accelerator.sync_gradients else self._schuss.accumulating():
            loss = super().training_step(model, *args, **keywords)
        self.__loss = loss if self.__is_between_steps else loss + self.__loss
        self.__is_between_steps = self.accelerator.sync_gradients
        return loss

    def __check_optimizer_is_ours(self) -> None:
        """Nothing would clip the gradients for another one."""
        optimizer: Any = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        if optimizer is not self._schuss:
            raise ValueError(
                f"{type(self).__name__} was given a {type(optimizer).__name__} in the place of the optimizer "
                f"that schuss builds. Say what that should do in 'recipe', or {_STOCK}."
            )

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The optimizer clips on its way through the gradients."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """Trainer's own would read every gradient, even with clipping off. `log` has ours."""

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._schuss is not None:
            logs |= self.__figures(self._schuss)
            if logs.get("learning_rate", 0) is None:  # the rule picks one for each tensor
                del logs["learning_rate"]
        super().log(logs, start_time)

    def __figures(self, optimizer: Optimizer) -> dict[str, float]:
        metrics = optimizer.metrics()
        if self.accelerator.optimizer_step_was_skipped:  # by its loss scaler, so those are of an earlier step
            metrics = {"skipped": 1.0, "lr": metrics.get("lr", 0.0)}
        if "train_mode" in optimizer.param_groups[0]:  # the metric lacks Schedule-Free's own warm-up
            metrics["lr"] = optimizer.state_dict()["param_groups"][0]["scheduled_lr"]
        trainers = {"lr": "learning_rate", "total_grad_norm": "grad_norm"}
        return {trainers.get(key, f"optim/{key}"): value for key, value in metrics.items()}

    def __use_averaged_weights(self) -> None:
        """Schedule-Free's model is the one of eval mode. The next training step switches back."""
        if self._schuss is not None:
            self._schuss.eval()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self.__use_averaged_weights()
        super().save_model(output_dir, _internal_call)

    def _finalize_training(self, *args: Any, **keywords: Any) -> Any:
        self.__use_averaged_weights()  # before the best checkpoint's weights replace them
        return super()._finalize_training(*args, **keywords)

    def __stock_groups(self) -> stock_trainer.StockGroups:
        assert self.model is not None
        decayed = set(self.get_decay_parameter_names(self.model))
        trained = [(name, param) for name, param in self.model.named_parameters() if param.requires_grad]
        return [[pair for pair in trained if (pair[0] in decayed) == decays] for decays in (True, False)]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._schuss is None or self.lr_scheduler is None:
            return super()._save_optimizer_and_scheduler(output_dir)
        groups = self._schuss.param_groups
        for group in groups if self.__has_own_rate else ():
            group["initial_lr"] = group["lr"]  # which a callback may have changed
        if self.is_fsdp_enabled:
            return super()._save_optimizer_and_scheduler(output_dir)
        is_sharded = any(g.get("shard") or any(isinstance(p, DTensor) for p in g["params"]) for g in groups)
        whole = self._schuss.full_state_dict() if is_sharded else None  # for which all ranks are needed
        if self.args.should_save:
            saved, scheduler = whole or self._schuss.state_dict(), self.lr_scheduler.state_dict()
            saved = stock_trainer.in_stock_form(saved, groups, self.__stock_groups()) or saved
            saved["param_groups"] = list(map(_without_clipping, saved["param_groups"]))
            torch.save(saved, Path(output_dir, OPTIMIZER_NAME))
            torch.save(
                stock_trainer.scheduler_for(saved["param_groups"], scheduler),
                Path(output_dir, SCHEDULER_NAME),
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        optimizer, scheduler = self._schuss, self.lr_scheduler
        if optimizer is None or scheduler is None:
            return super()._load_optimizer_and_scheduler(checkpoint)
        peaks = {p: group.get("initial_lr") for group in optimizer.param_groups for p in group["params"]}
        saved_groups: list[dict[str, Any]] = []

        def before_load(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            saved_groups[:] = stock_trainer.with_names(saved["param_groups"], self.__stock_groups())
            return {**saved, "param_groups": list(map(self.__as_resumed, saved_groups))}

        def load_scheduler(saved: dict[str, Any]) -> None:
            for group in optimizer.param_groups:
                if self.__has_own_rate:
                    group["initial_lr"] = group["lr"]
                    continue
                peak = next((peaks[p] for p in group["params"] if p in peaks), None)
                if peak is not None and "lr" in group.get("fixed_fields", ()):
                    group["initial_lr"] = peak
                stock_trainer.go_on_with_schedule(group, saved_groups)
            scheduler.load_state_dict(stock_trainer.scheduler_for(optimizer.param_groups, saved))

        # Trainer finds and reads the files, first the optimizer's. A scheduler takes no hooks.
        stand_in: Any = SimpleNamespace(load_state_dict=load_scheduler)
        self.lr_scheduler = stand_in
        try:
            with optimizer.register_load_state_dict_pre_hook(before_load):
                super()._load_optimizer_and_scheduler(checkpoint)
        finally:
            self.lr_scheduler = scheduler

    def __as_resumed(self, saved: dict[str, Any]) -> dict[str, Any]:
        group = _without_clipping(saved)
        if self.__has_own_rate and "initial_lr" in group:  # no scheduler goes on from a decayed rate
            group["lr"] = group["initial_lr"]
        return group


def with_schuss(cls: type[transformers.Trainer]) -> type[Any]:
    """A subclass of any Trainer, such as TRL's, that also is a `schuss.hf.Trainer` and takes `recipe`."""
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise TypeError(f"with_schuss takes a subclass of transformers.Trainer, but got {cls!r}.")
    if issubclass(cls, Trainer):
        return cls
    if own := [name for name in _REPLACED if getattr(cls, name) is not getattr(transformers.Trainer, name)]:
        warnings.warn(
            f"schuss builds the optimizer and clips, so {cls.__name__}'s own {' and '.join(own)} will not "
            "be used. Put any groups or options from there into 'recipe'.",
            stacklevel=2,
        )
    base: type = cls
    return _combined(base)


@cache
def _combined(cls: type) -> type:
    if cls is transformers.Trainer:
        return Trainer
    return type(cls.__name__, (Trainer, cls), {"__doc__": cls.__doc__})
