"""Protenix's saved config.yaml, and its dotted flags."""

import glob
from collections.abc import Mapping
from typing import Any

from schuss.dialects import _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._schedules import (
    Clock,
    Schedule,
    geometric,
    need_horizon,
    new_stage,
    sequence,
    shape,
    shifted,
)
from schuss.dialects._section import Options, Section

_CLOCK = Clock(count_skipped=True)
_SCHEDULERS = ("af3", "cosine_annealing", "constant")
_CONSTANT = {"name": "constant"}
_SUBSTRINGS_OF_MODEL: dict[str, list[str]] = {
    "protenix-v2": [],
    **{f"protenix_base_{name}": [] for name in ("default_v0.5.0", "default_v1.0.0", "20250630_v1.0.0")},
    **{f"protenix_{name}_v0.5.0": [] for name in ("mini_default", "tiny_default", "mini_esm", "mini_ism")},
    "protenix_base_constraint_v0.5.0": [
        f"constraint_embedder.{name}_z_embedder"
        for name in ("substructure", "pocket", "contact", "contact_atom")
    ],
}
# Other programs have a --max_steps too, and these beside it. Protenix's defaults must not take their place.
_NOT_ITS_OWN = {
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_scheduler",
    "weight_decay": "adam.weight_decay",
    "max_grad_norm": "grad_clip_norm",
    "adam_beta1": "adam.beta1",
    "adam_beta2": "adam.beta2",
}


def nest(flags: Mapping[str, Any]) -> Options:
    """The config that dotted flags such as --adam.beta1 stand for."""
    config: Options = {}
    for flag, value in flags.items():
        name, _, key = flag.removeprefix("--").partition(".")
        if not key:
            config[name] = value
        elif isinstance(config.setdefault(name, {}), dict):
            config[name][key] = value
    return config


def translate(document: Mapping[str, Any], context: Context) -> Options:
    config = Section(document)
    for key, its_own in _NOT_ITS_OWN.items():
        if key in config.data:
            config.fail(
                key, f"is no key of Protenix, which has '{its_own}'. For another program, write a recipe."
            )
    adam = config.section("adam")
    decoupled = adam.flag("use_adamw")
    lr, schedule = _base_schedule(config, context)
    substrings = _substrings(config, context)
    if decoupled and schedule == _CONSTANT and not substrings:  # This scheduler leaves AdamW its own rate.
        lr = context.lr(adam.number("lr", lr))
    elif adam.number("lr", lr) not in (lr, config.number("lr", lr)):
        context.warn(adam, "lr", "has no effect: the schedule replaces it before the first update.")
    recipe = {
        "rule": "adamw" if decoupled else "adam",
        "lr": lr,
        "betas": [adam.number("beta1", 0.9), adam.number("beta2", 0.95)],
        "eps": 1e-8,
        "weight_decay": adam.number("weight_decay", 1e-8),
        "max_grad_norm": config.clipping("grad_clip_norm", 10.0),
        "schedule": _resumed(_CLOCK.attach(schedule), config, context),
        "fixed_fields": ["lr"],
    }
    entries = _finetuning(config.section("finetune"), substrings, lr) if substrings else []
    entries += [{"ndim": [0, 1], "weight_decay": 0.0}] if decoupled else []
    adam.check_all_read()
    context.warn_of_unknown(config, _harmless_keys.PROTENIX)
    return recipe | ({"groups": entries} if entries else {})


def _resumed(schedule: Schedule, config: Section, context: Context) -> Schedule:
    context.warn_of_fresh_state(config, "skip_load_optimizer", config.flag("skip_load_optimizer"))
    by_step = config.flag("load_step_for_scheduler")
    restarts = config.flag("skip_load_scheduler") and not by_step
    return new_stage(schedule, config, "load_checkpoint_path") if restarts else schedule


def _base_schedule(config: Section, context: Context) -> tuple[float, Schedule]:
    name = config.choice("lr_scheduler", _SCHEDULERS, "af3")
    lr, warmup = config.number("lr", 0.0018), config.count("warmup_steps", 10)
    period, floor = config.count("decay_every_n_steps", 50_000, low=1), config.number("min_lr_ratio", 0.1)
    stated_total = config.count("max_steps", None, low=1)
    total = context.total_steps() or stated_total
    af3 = config.section("af3_lr_scheduler")
    if name == "constant":
        return context.lr(lr), _CONSTANT
    if name == "af3":  # It reads only its own copies of these keys.
        lr, warmup = af3.number("lr", lr), af3.count("warmup_steps", warmup)
    warmup = context.warmup(warmup)
    if name == "cosine_annealing":
        return context.lr(lr), _cosine(warmup, need_horizon(total, "'max_steps' is missing"), floor)
    decay = geometric(
        af3.positive("decay_factor", 0.95), af3.count("decay_every_n_steps", period, low=1), stairs=True
    )
    af3.check_all_read()
    return context.lr(lr), sequence(
        [shape("linear", 0, 1, warmup), shifted(decay, warmup)], [warmup], earlier=True
    )


def _cosine(warmup: int, total: int, floor: float) -> Schedule:
    return _CLOCK.named("cosine", warmup, total, initial_ratio=1 / (warmup + 1), final_ratio=floor)


def _substrings(config: Section, context: Context) -> list[str]:
    """Those of the fine-tuned parameters. A model's name brings its own, which stated ones replace."""
    key, name = "finetune_params_with_substring", config.text("model_name", None)
    if key not in config and name is not None:
        model = name.strip().lower()
        if model not in _SUBSTRINGS_OF_MODEL:
            why = "whose own settings are not known. The config.yaml that its run saves has them."
            context.warn(config, "model_name", f"is {name[:80]}, {why}")
        return _SUBSTRINGS_OF_MODEL.get(model, [])
    parts = [part.strip() for item in config.each(key, Section.text, []) for part in item.split(",")]
    return [part for part in parts if part] if parts and parts[0] else []


def _finetuning(finetune: Section, substrings: list[str], base_lr: float) -> list[Options]:
    patterns = [f"*{glob.escape(part)}*" for part in substrings]
    warmup, total = finetune.count("warmup_steps", 1000), finetune.count("max_steps", 20_000, low=1)
    schedule = _cosine(warmup, total, finetune.number("min_lr_ratio", 0.1))
    if finetune.choice("lr_scheduler", _SCHEDULERS[1:], "cosine_annealing") == "constant":
        schedule = _CONSTANT
    entry = {"match": patterns, "lr": finetune.number("lr", 0.0018), "schedule": _CLOCK.attach(schedule)}
    finetune.pass_over("decay_every_n_steps")
    finetune.check_all_read()
    return [entry | {"tag": "finetune"}] + (
        [] if base_lr else [{"not": {"tagged": "finetune"}, "exclude": True}]
    )
