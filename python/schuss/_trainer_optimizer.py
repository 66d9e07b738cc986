"""The optimizer that a recipe and transformers' TrainingArguments describe together."""

import glob
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import TrainingArguments
from transformers.trainer_utils import check_target_module_exists

from schuss import _engine
from schuss._build import build
from schuss._checkpoint.options import CLIPPING
from schuss._model import bare_names
from schuss._plan import plan
from schuss._recipe import Recipe
from schuss._step.optimizer import Optimizer
from schuss.dialects import RecipeSource, load_recipe
from schuss.dialects._context import Context
from schuss.dialects._hf_optim import DEFAULT_OPTIMS, optim_name, optim_options
from schuss.dialects._matrices import FIXED_RATE
from schuss.dialects._section import Options, Section

_UNDECAYED = "undecayed_by_trainer"


def build_for_trainer(
    model: nn.Module,
    source: RecipeSource | None,
    args: TrainingArguments,
    steps: int,
    decayed: Collection[str],
    *,
    is_fsdp: bool,
) -> tuple[Optimizer, bool]:
    """The optimizer, and whether it sets its own learning rate, so that no scheduler may.

    `steps` is the length of the run, or 0 if that is unknown. `decayed` names what Trainer would decay.
    """
    chosen = _chosen_by_optim(model, args)
    stated = {"rule": chosen["rule"]} if source is None else _read(source, chosen, args, steps)
    if args.optim not in DEFAULT_OPTIMS:
        stated = _merged(chosen, stated)
    if is_fsdp:  # which shards the state itself, but only once the optimizer exists
        stated.pop("shard", None)
    recipe = Recipe(stated, **_unsaid(stated, args, steps))
    exemptions = {} if "weight_decay" in stated else _exemptions_from_decay(model, recipe, set(decayed))
    optimizer = build(model, recipe, **exemptions)
    if source is None and "train_mode" in optimizer.defaults and args.lr_scheduler_type != "constant":
        warnings.warn(
            "schuss runs Schedule-Free without the scheduler that Trainer would add. Set "
            "lr_scheduler_type='constant', or give the recipe a 'schedule'.",
            stacklevel=2,
        )
    return optimizer, "schedule" in stated or sets_its_rate(optimizer.defaults)


def sets_its_rate(options: Options) -> bool:
    return bool(options.get("schedule")) or "train_mode" in options or options["lr"] is None


def _chosen_by_optim(model: nn.Module, args: TrainingArguments) -> Options:
    arguments, context = Section(vars(args)), Context({}, Path(), None)
    is_galore = optim_name(arguments).startswith("galore")
    options = optim_options(arguments, context, projected=_projected(model, args) if is_galore else None)
    for message in context.warnings:
        warnings.warn(f"TrainingArguments: {message}", stacklevel=2)
    return options


def _projected(model: nn.Module, args: TrainingArguments) -> Options:
    """The weights that Trainer gives to GaLore. A tied one counts only under its first name."""
    targets = args.optim_target_modules or []
    takes_all = isinstance(targets, str) and targets.replace("_", "-") == "all-linear"
    weights = {
        f"{name}.weight"
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and (takes_all or check_target_module_exists(targets, name))
    }
    named = dict(model.named_parameters())
    pairs = zip(named, bare_names(named), strict=True)
    found = [glob.escape(bare) for name, bare in pairs if name in weights and named[name].requires_grad]
    if not found:
        raise ValueError(
            f"'optim_target_modules' is {args.optim_target_modules!r}, which names no nn.Linear that is "
            "trained. Give the layers that GaLore is to project, such as ['attn', 'mlp'] or 'all-linear'."
        )
    return {"match": found}


def _read(source: RecipeSource, chosen: Options, args: TrainingArguments, steps: int) -> Options:
    """A keyword would replace what a config says, so it only goes to one that asks for it, as "auto" does."""
    offered = {
        "rule": chosen["rule"],
        "lr": args.learning_rate,
        "betas": [args.adam_beta1, args.adam_beta2],
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
        "max_grad_norm": _max_grad_norm(args),
        "warmup_steps": args.get_warmup_steps(steps),
        **({"total_steps": steps} if steps > 0 else {}),
    }
    keywords: Options = {}
    while True:
        try:  # Under fp16=True it is Trainer that scales the loss.
            return load_recipe(source, fp16=False, **keywords).to_dict()
        except ValueError as error:
            key = getattr(error, "missing_key", None)
            if key not in offered:
                raise
            keywords[key] = offered.pop(key)
            if key == "rule":  # A DeepSpeed config without an optimizer leaves that to Trainer.
                keywords |= {option: value for option, value in chosen.items() if option != "groups"}
                keywords["lr"] = offered.pop("lr", args.learning_rate)


def _merged(chosen: Options, stated: Options) -> Options:
    if chosen["rule"] != stated["rule"]:
        raise ValueError(
            f"'optim' asks for the rule '{chosen['rule']}', but 'recipe' has '{stated['rule']}'. Leave "
            "'optim' out, or name its rule in the recipe."
        )
    if stated.get("relative_step"):
        chosen = {key: value for key, value in chosen.items() if key not in FIXED_RATE}
    entries = [*chosen.get("groups", ()), *(stated.get("groups") or ())]
    return chosen | stated | {"groups": entries}


def _max_grad_norm(args: TrainingArguments) -> float | None:
    return args.max_grad_norm if args.max_grad_norm and args.max_grad_norm > 0 else None


def _unsaid(stated: Options, args: TrainingArguments, steps: int) -> Options:
    """The keywords that complete a recipe from Trainer's arguments."""
    defaults = _engine.rule_defaults(stated["rule"])
    taken: Options = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    if _engine.rule_traits(stated["rule"]).adam:
        taken |= {
            "betas": [args.adam_beta1, args.adam_beta2, *defaults["betas"][2:]],
            "eps": args.adam_epsilon,
        }
    if defaults["lr"] is None and stated.get("relative_step"):
        del taken["lr"]
    elif defaults["lr"] is None:
        taken |= FIXED_RATE
    if stated.keys().isdisjoint(CLIPPING):
        taken["max_grad_norm"] = _max_grad_norm(args)

    schedule = stated.get("schedule")
    if isinstance(schedule, dict):
        lacks_warmup = "name" in schedule and not any(key.startswith("warmup_") for key in schedule)
    else:
        lacks_warmup = schedule is None and "warmup_steps" in defaults
    if lacks_warmup and (warmup := args.get_warmup_steps(steps)):
        taken["warmup_steps"] = warmup
    return {key: value for key, value in taken.items() if key not in stated}


def _exemptions_from_decay(model: nn.Module, recipe: Recipe, names: set[str]) -> dict[str, Any]:
    """Keywords for `build` that spare what Trainer spares, unless an entry gives it a decay."""
    decayed: set[Tensor] = {param for name, param in model.named_parameters() if name in names}
    entries = recipe.to_dict().get("groups") or []
    for group in plan(model, recipe).groups:
        if any("weight_decay" in entries[position] for position in group.entries):
            decayed.update(group.params)
    return {
        "groups": [{"tag": _UNDECAYED, "weight_decay": 0.0}],
        "predicates": {_UNDECAYED: lambda _, param: param not in decayed},
    }
