"""Hugging Face's Trainer, with an optimizer made from a recipe. The manual is docs/hosts.md."""

from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from schuss import _engine
from schuss._build import build
from schuss._checkpoint import stock_trainer
from schuss._plan import plan
from schuss._recipe import Recipe
from schuss._step.optimizer import Optimizer
from schuss.dialects import RecipeSource, load_recipe

__all__ = ["Trainer"]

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
            "Install transformers 5.27, or give the stock Trainer optimizer_cls_and_kwargs."
        )

_STOCK = "use transformers.Trainer with optimizer_cls_and_kwargs=(schuss.AdamW, {'lr': ...})"
_CLIPPING = {"max_grad_norm", "max_grad_norm_ratio", "max_grad_value"}
_UNDECAYED = "undecayed_by_trainer"

_DEFAULT_OPTIMS = ("adamw_torch", "adamw_torch_fused")
# The other values of `optim` that Trainer sets up as `_unsaid` does.
_RULE_OF_OPTIM = {
    **{name: name for name in ("sgd", "adafactor", "adagrad", "rmsprop", "ademamix")},
    **{f"schedule_free_{name}": f"{name}schedulefree" for name in ("adamw", "radam", "sgd")},
    "stable_adamw": "stableadamw",
}


def _read(source: RecipeSource, steps: int) -> Recipe:
    """The keyword `total_steps` replaces a horizon, so it only goes to a recipe that asks for one."""
    try:
        return load_recipe(source)
    except ValueError as error:
        if getattr(error, "missing_key", None) != "total_steps" or steps < 1:
            raise
    return load_recipe(source, total_steps=steps)


def _unsaid(stated: dict[str, Any], args: transformers.TrainingArguments, steps: int) -> dict[str, Any]:
    """The keywords that complete a recipe from Trainer's arguments."""
    defaults = _engine.rule_defaults(stated["rule"])
    taken: dict[str, Any] = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    if _engine.rule_traits(stated["rule"]).adam:
        taken |= {
            "betas": [args.adam_beta1, args.adam_beta2, *defaults["betas"][2:]],
            "eps": args.adam_epsilon,
        }
    if defaults["lr"] is None and stated.get("relative_step"):
        del taken["lr"]
    elif defaults["lr"] is None:
        taken |= {"relative_step": False, "scale_parameter": False}  # as Trainer runs Adafactor
    if _CLIPPING.isdisjoint(stated):
        taken["max_grad_norm"] = args.max_grad_norm if args.max_grad_norm > 0 else None

    schedule = stated.get("schedule")
    if isinstance(schedule, dict):
        lacks_warmup = "name" in schedule and not any(key.startswith("warmup_") for key in schedule)
    else:
        lacks_warmup = schedule is None and "warmup_steps" in defaults
    if lacks_warmup and (warmup := args.get_warmup_steps(steps)):
        taken["warmup_steps"] = warmup
    return {key: value for key, value in taken.items() if key not in stated}


def _sets_its_rate(options: dict[str, Any]) -> bool:
    return bool(options.get("schedule")) or "train_mode" in options or options["lr"] is None


def _without_clipping(group: dict[str, Any]) -> dict[str, Any]:
    """The stock Trainer keeps its clipping out of checkpoints, so a resume takes it from the arguments."""
    return {key: value for key, value in group.items() if key not in _CLIPPING}


def _reshard(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


class _NoScheduler(LambdaLR):
    """Trainer always has a scheduler. This one leaves every rate alone, even a rate of None."""

    def get_lr(self) -> list[float | Tensor]:
        return [group["lr"] for group in self.optimizer.param_groups]


class Trainer(transformers.Trainer):
    """transformers' Trainer, in which schuss clips, steps and reports the gradient norm.

    Args:
        recipe: Whatever `schuss.load_recipe` takes. What it leaves unsaid comes from the TrainingArguments.
    """

    def __init__(self, *args: Any, recipe: RecipeSource | None = None, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._check_arguments()
        self._optim_rule = _RULE_OF_OPTIM.get(self.args.optim)
        self._recipe = {"rule": self._optim_rule or "adamw"} if recipe is None else recipe
        self._schuss: Optimizer | None = None  # `optimizer` is accelerate's wrapper around it
        self._has_own_rate = False
        self._loss: Tensor | float = 0.0  # summed over the micro-batches of the latest step
        self._is_between_steps = True

    def _check_arguments(self) -> None:
        given = (self.optimizer, self.lr_scheduler, self.optimizer_cls_and_kwargs)
        if any(value is not None for value in given):
            raise ValueError(
                "schuss.hf.Trainer builds its optimizer from 'recipe'. Leave 'optimizers' and "
                f"'optimizer_cls_and_kwargs' out, or {_STOCK}."
            )
        if self.args.optim not in (*_DEFAULT_OPTIMS, *_RULE_OF_OPTIM) or self.args.optim_args:
            raise ValueError(
                f"'optim' may be one of {', '.join((*_DEFAULT_OPTIMS, *_RULE_OF_OPTIM))}, without "
                "'optim_args'. Otherwise leave both out, and give the rule and its options in 'recipe'."
            )
        if self.is_deepspeed_enabled:
            raise ValueError(
                "With 'deepspeed', its engine clips and steps, so a recipe cannot be followed. For ZeRO-1 "
                f"leave it out and put 'shard: true' into the recipe. Otherwise {_STOCK}."
            )

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self.state.max_steps = num_training_steps
        super().create_optimizer_and_scheduler(num_training_steps)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        # Each run starts its schedule afresh, and a recipe's schedule is part of the optimizer.
        was_prepared = self.optimizer is not self._schuss
        if self.optimizer is None or (was_prepared and self._has_own_rate):
            trained = self.model if model is None else model
            assert trained is not None
            self.optimizer = self._schuss = self._build(trained)
        return self.optimizer

    def _build(self, model: nn.Module) -> Optimizer:
        steps = self.state.max_steps or max(0, self.args.max_steps)
        stated = _read(self._recipe, steps).to_dict()
        if self._optim_rule not in (None, stated["rule"]):
            raise ValueError(
                f"'optim' asks for the rule '{self._optim_rule}', but 'recipe' has '{stated['rule']}'. Leave "
                "'optim' out, or name its rule in the recipe."
            )
        recipe = Recipe(stated, **_unsaid(stated, self.args, steps))
        exemptions = {} if "weight_decay" in stated else self._exemptions_from_decay(model, recipe)
        optimizer = build(model, recipe, **exemptions)
        self._has_own_rate = "schedule" in stated or _sets_its_rate(optimizer.defaults)
        for number, group in enumerate(optimizer.param_groups):
            self._check_group(number, group)
        if optimizer.param_groups[0].get("skip_sigma"):
            optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {**kwargs, "loss": self._loss}))
        return optimizer

    def _exemptions_from_decay(self, model: nn.Module, recipe: Recipe) -> dict[str, Any]:
        """Keywords for `build` that spare what Trainer spares, unless an entry gives it a decay."""
        names = set(self.get_decay_parameter_names(model))
        decayed: set[Tensor] = {param for name, param in model.named_parameters() if name in names}
        entries = recipe.to_dict().get("groups") or []
        for group in plan(model, recipe).groups:
            if any("weight_decay" in entries[position] for position in group.entries):
                decayed.update(group.params)
        return {
            "groups": [{"tag": _UNDECAYED, "weight_decay": 0.0}],
            "predicates": {_UNDECAYED: lambda _, param: param not in decayed},
        }

    def _check_group(self, number: int, group: dict[str, Any]) -> None:
        if group.get("loss_scale"):
            raise ValueError(
                "Trainer does not multiply the loss by the recipe's 'loss_scale'. Set that to None, and for "
                "a loss scale pass fp16=True with float32 weights."
            )
        if group.get("in_backward") and self.accelerator.scaler is not None:
            raise ValueError("'in_backward' would update before fp16=True unscales. Use bf16=True.")
        if _sets_its_rate(group) and not self._has_own_rate:
            raise ValueError(
                f"Group {number} sets its own rate, but the others follow 'lr_scheduler_type', which would "
                "change it too. Give the recipe a top-level 'schedule', or 'schedule: null' for none."
            )

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> LRScheduler:
        if self._has_own_rate and self._schuss is not None:
            self.lr_scheduler = _NoScheduler(self._schuss, lambda _: 1.0)
        return super().create_scheduler(num_training_steps, optimizer)

    def training_step(self, model: nn.Module, *args: Any, **keywords: Any) -> Tensor:
        if self._schuss is None:
            return super().training_step(model, *args, **keywords)
        if self.is_fsdp_enabled and any(g.get("train_mode") is False for g in self._schuss.param_groups):
            _reshard(model)  # or the weights gathered for an evaluation would outlive the switch back
        with nullcontext() if self.accelerator.sync_gradients else self._schuss.accumulating():
            loss = super().training_step(model, *args, **keywords)
        self._loss = loss if self._is_between_steps else loss + self._loss
        self._is_between_steps = self.accelerator.sync_gradients
        return loss

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The optimizer clips on its way through the gradients."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """Trainer's own would read every gradient, even with clipping off. `log` has ours."""

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._schuss is not None:
            logs |= self._figures(self._schuss)
            if logs.get("learning_rate", 0) is None:  # the rule picks one for each tensor
                del logs["learning_rate"]
        super().log(logs, start_time)

    def _figures(self, optimizer: Optimizer) -> dict[str, float]:
        metrics = optimizer.metrics()
        if self.accelerator.optimizer_step_was_skipped:  # by its loss scaler, so those are of an earlier step
            metrics = {"skipped": 1.0, "lr": metrics.get("lr", 0.0)}
        if "train_mode" in optimizer.param_groups[0]:  # the metric lacks Schedule-Free's own warm-up
            metrics["lr"] = optimizer.state_dict()["param_groups"][0]["scheduled_lr"]
        trainers = {"lr": "learning_rate", "total_grad_norm": "grad_norm"}
        return {trainers.get(key, f"optim/{key}"): value for key, value in metrics.items()}

    def _use_averaged_weights(self) -> None:
        """Schedule-Free's model is the one of eval mode. The next training step switches back."""
        if self._schuss is not None:
            self._schuss.eval()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._use_averaged_weights()
        super().save_model(output_dir, _internal_call)

    def _finalize_training(self, *args: Any, **keywords: Any) -> Any:
        self._use_averaged_weights()  # before the best checkpoint's weights replace them
        return super()._finalize_training(*args, **keywords)

    def _stock_groups(self) -> stock_trainer.StockGroups:
        assert self.model is not None
        decayed = set(self.get_decay_parameter_names(self.model))
        trained = [(name, param) for name, param in self.model.named_parameters() if param.requires_grad]
        return [[pair for pair in trained if (pair[0] in decayed) == decays] for decays in (True, False)]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._schuss is None or self.lr_scheduler is None:
            return super()._save_optimizer_and_scheduler(output_dir)
        groups = self._schuss.param_groups
        for group in groups if self._has_own_rate else ():
            group["initial_lr"] = group["lr"]  # which a callback may have changed
        if self.is_fsdp_enabled:
            return super()._save_optimizer_and_scheduler(output_dir)
        is_sharded = any(g.get("shard") or any(isinstance(p, DTensor) for p in g["params"]) for g in groups)
        whole = self._schuss.full_state_dict() if is_sharded else None  # for which all ranks are needed
        if self.args.should_save:
            saved, scheduler = whole or self._schuss.state_dict(), self.lr_scheduler.state_dict()
            saved = stock_trainer.in_stock_form(saved, groups, self._stock_groups()) or saved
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
            saved_groups[:] = stock_trainer.with_names(saved["param_groups"], self._stock_groups())
            return {**saved, "param_groups": list(map(self._as_resumed, saved_groups))}

        def load_scheduler(saved: dict[str, Any]) -> None:
            for group in optimizer.param_groups:
                if self._has_own_rate:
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

    def _as_resumed(self, saved: dict[str, Any]) -> dict[str, Any]:
        group = _without_clipping(saved)
        if self._has_own_rate and "initial_lr" in group:  # no scheduler goes on from a decayed rate
            group["lr"] = group["initial_lr"]
        return group
