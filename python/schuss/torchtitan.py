"""torchtitan's optimizer component. The manual is docs/pretraining-hosts.md."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.components import optim as titan
from torchtitan.components.checkpointer.base import OPTIMIZER
from torchtitan.components.optim.utils import load_flat_optim_state_dict
from torchtitan.config.override import derive, override
from torchtitan.distributed import ParallelismContext

from schuss._build import build_as
from schuss._checkpoint import flattened, hosts
from schuss._checkpoint.callers import variables_of
from schuss._checkpoint.options import CLIPPING
from schuss._model import Inventory
from schuss._pretraining import check_options, last_step
from schuss._recipe import Recipe, rule_defaults
from schuss._step.optimizer import Optimizer

__all__ = ["Optim", "optim"]

_RULES = {titan.AdamW.Config: "adamw", titan.Adam.Config: "adam"}


class _OptimizersContainer(titan.OptimizersContainer):
    """Holds one optimizer for all patterns and all of this rank's stages, so that they share one norm."""

    def __init__(self, optimizer: Optimizer, model_parts: list[nn.Module], kernels: dict[str, Any]) -> None:
        self.optimizers, self.model_parts = [optimizer], model_parts
        self.loss: Tensor | None = None  # for `skip_sigma`
        self._kernels = kernels
        self._post_init([param for group in optimizer.param_groups for param in group["params"]])
        optimizer.register_load_state_dict_pre_hook(flattened.restored)

    def step(self, closure: None = None) -> None:
        self.optimizers[0].step(closure, loss=self.loss)

    def state_dict(self) -> dict[str, Any]:
        (optimizer,) = self.optimizers
        _allocate_state(optimizer)
        saved = optimizer.state_dict()
        hosts.repeat_progress(saved)
        names = [group["param_names"] for group in saved["param_groups"]]
        if (load := variables_of("torch", "load")) and "storage_reader" in load:
            saved = flattened.for_loading(saved, load["storage_reader"].read_metadata(), OPTIMIZER)
        else:
            saved["param_groups"] = [{**self._kernels, **group} for group in saved["param_groups"]]
            saved = flattened.for_saving(saved)
        flat: dict[str, Any] = {}
        for group, group_names in zip(saved["param_groups"], names, strict=True):
            options = {key: value for key, value in group.items() if key not in ("params", "capturable")}
            for number, name in zip(group["params"], group_names, strict=True):
                flat |= {f"param_groups.{name}.{key}": value for key, value in options.items()}
                flat |= {
                    f"state.{name}.{key}": entry for key, entry in saved["state"].get(number, {}).items()
                }
        return flat

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _allocate_state(self.optimizers[0])
        load_flat_optim_state_dict(self.optimizers[0], state_dict)


def _allocate_state(optimizer: Optimizer) -> None:
    """torchtitan takes a step for this, which would move the clock and wait for the other stages."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    lacking = [p for p in params if p.requires_grad and p.grad is None and not optimizer.state.get(p)]
    for param in lacking:
        param.grad = torch.zeros_like(param, dtype=param.grad_dtype)
    try:
        optimizer._driver().allocate(optimizer._engine)
    finally:
        for param in lacking:
            param.grad = None


class _NoClipping:
    """The optimizer clips on its way through the gradients."""

    def clip_grad_norm_(self, parameters: list[nn.Parameter], *_: Any, **__: Any) -> Tensor:
        return torch.zeros((), device="cpu")


@dataclass
class _Built:
    """Stands for a config whose component exists already."""

    component: Any

    def build(self, **_: Any) -> Any:
        return self.component


class Optim(titan.Optim):
    """torchtitan's `Optim`, in which one schuss optimizer clips and steps."""

    @dataclass(kw_only=True, slots=True)
    class Config(titan.Optim.Config):
        recipe: dict[str, Any] = field(default_factory=dict)
        """Its keys override those of `optimizer` and `max_norm`. With a `rule`, it replaces `optimizer`."""

    def __init__(
        self,
        config: Config,
        *,
        model_parts: list[nn.Module],
        parallelism_context: ParallelismContext,
        **arguments: Any,
    ) -> None:
        _check_config(config)
        stages = parallelism_context.get_optional_mesh("pp")
        optimizer = _build(config, model_parts, is_pipeline=stages is not None)
        if stages is not None:
            optimizer.share_norm(stages.get_group())
        stated = Recipe(config.recipe).to_dict()
        self._skips_nonfinite = bool(stated.get("skip_nonfinite") or stated.get("skip_sigma"))
        self._judges_loss = bool(stated.get("skip_sigma"))
        # A stock run that resumes from ours takes its choice of kernel from the checkpoint.
        first = next(iter(config.optimizer.optimizers), titan.AdamW.Config(pattern=""))
        kernels = {key: getattr(first, key, None) for key in ("foreach", "fused")}
        container = _OptimizersContainer(optimizer, model_parts, kernels)
        built: dict[str, Any] = {"optimizer": _Built(container), "gradient_clipper": _Built(_NoClipping())}
        super().__init__(
            replace(config, **built),
            model_parts=model_parts,
            parallelism_context=parallelism_context,
            **arguments,
        )
        self.config = config

    def _update(self, loss: Tensor) -> Tensor:
        if self._judges_loss:
            self.optimizers.loss = loss if self.pp_has_last_stage else torch.zeros_like(loss)
        if self._skips_nonfinite:
            self.optimizers.step()
        else:
            super()._update(loss)  # which stops the run if the loss is not finite
        norm = last_step(self.optimizers.optimizers[0]).grad_norm
        assert norm is not None
        if not self._skips_nonfinite:
            torch._assert_async(
                norm.isfinite(),
                "The gradient norm is not finite, and no weight was updated. To go on after such a step, "
                "put skip_nonfinite=True into the recipe.",
            )
        return norm


@override(target=titan.Optim.Config, exact=True, description="schuss clips and steps")
def optim(config: titan.Optim.Config, **recipe: Any) -> Optim.Config:
    """The same config with schuss as its optimizer. The keywords are the recipe."""
    converted: Optim.Config = derive(config, Optim.Config, recipe=recipe)
    return converted


def _check_config(config: Optim.Config) -> None:
    if config.enable_cuda_graph:
        raise ValueError("schuss.torchtitan does not capture its step. Set optim.enable_cuda_graph=False.")
    for key, stock in (("optimizer", titan.OptimizersContainer), ("gradient_clipper", titan.GradientClipper)):
        if (kind := type(getattr(config, key))) is not stock.Config:
            raise ValueError(
                f"optim.{key} is a {kind.__qualname__}, whose work schuss would leave undone. Make it a "
                f"{stock.__name__}.Config."
            )


def _build(config: Optim.Config, model_parts: list[nn.Module], *, is_pipeline: bool) -> Optimizer:
    inventory = Inventory(model_parts)
    if len(model_parts) > 1:  # Stages keep the names of the whole model, so they need no numbers.
        inventory.described = [i._replace(name=i.name.partition(".")[2]) for i in inventory.described]
    stated = dict(config.recipe)
    entries, predicates = ([], {}) if "rule" in stated else _patterns(config, model_parts)
    defaults: dict[str, Any] = {"strict": not is_pipeline}  # A glob may be meant for another stage.
    if stated.keys().isdisjoint(CLIPPING):
        defaults["max_grad_norm"] = config.max_norm
    # With skip_nonfinite the norm is always taken, and nothing is written before the run stops.
    forced = {"groups": [*entries, *stated.get("groups", ())], "skip_nonfinite": True}
    recipe = Recipe(defaults | stated | forced)
    optimizer = build_as(Optimizer, inventory, recipe, predicates)
    check_options(optimizer, "torchtitan")
    if any(group.get("schedule") for group in optimizer.param_groups):
        raise ValueError("optim.lr_scheduler scales the learning rate. Take 'schedule' out of the recipe.")
    return optimizer


def _patterns(
    config: Optim.Config, model_parts: list[nn.Module]
) -> tuple[list[dict[str, Any]], dict[str, Callable[[str, Tensor], bool]]]:
    """An entry for each of torchtitan's optimizers, and the test for its parameters. The first match wins."""
    left = {p: name for part in model_parts for name, p in part.named_parameters() if p.requires_grad}
    entries, predicates = [], {}
    for number, own in enumerate(config.optimizer.optimizers):
        if type(own) not in _RULES:
            raise ValueError(
                f"optim.optimizer.optimizers[{number}] is a {type(own).__qualname__}, but only AdamW and "
                "Adam are translated. Give the recipe a 'rule', such as 'muon', and its options."
            )
        taken = {param for param, name in left.items() if re.search(own.pattern, name)}
        if not taken:
            raise ValueError(f"The optimizer pattern {own.pattern!r} matches no parameter that is left.")
        left = {param: name for param, name in left.items() if param not in taken}
        options = {key: getattr(own, key) for key in ("lr", "betas", "eps", "weight_decay")}
        options |= {"state_dtype": "bf16"} if own.moment_dtype == "bfloat16" else {}
        rule, tag = _RULES[type(own)], f"optimizer{number}"
        options |= {
            key: value for key, value in config.recipe.items() if key in {*options, *rule_defaults(rule)}
        }
        entries.append({"tag": tag, "rule": rule, **options})
        predicates[tag] = _is_among(taken)
    if left:
        raise ValueError(
            f'No pattern of optim.optimizer matches "{next(iter(left.values()))}". Add one, or give the '
            "recipe a 'rule'."
        )
    return entries, predicates


def _is_among(params: set[nn.Parameter]) -> Callable[[str, Tensor], bool]:
    return lambda _, param: param in params
