"""Protenix's saved config.yaml, and its dotted flags."""

import glob
from collections.abc import Mapping
from typing import Any

from schuss.dialects._context import Context
from schuss.dialects._schedules import Clock, Schedule, geometric, need_horizon, sequence, shape, shifted
from schuss.dialects._section import Options, Section

_CLOCK = Clock(count_skipped=True)
_SCHEDULERS = ("af3", "cosine_annealing", "constant")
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
    if adam.number("lr", lr) not in (lr, config.number("lr", lr)):
        context.warn(adam, "lr", "has no effect: the schedule replaces it before the first update.")
    recipe = {
        "rule": "adamw" if decoupled else "adam",
        "lr": lr,
        "betas": [adam.number("beta1", 0.9), adam.number("beta2", 0.95)],
        "eps": 1e-8,
        "weight_decay": adam.number("weight_decay", 1e-8),
        "max_grad_norm": config.number("grad_clip_norm", None if "grad_clip_norm" in config.data else 10.0)
        or None,
        "schedule": _CLOCK.attach(schedule),
        "fixed_fields": ["lr"],
    }
    entries = _finetuning(config, lr) + ([{"ndim": [0, 1], "weight_decay": 0.0}] if decoupled else [])
    adam.check_all_read()
    config.check_typos()
    return recipe | ({"groups": entries} if entries else {})


def _base_schedule(config: Section, context: Context) -> tuple[float, Schedule]:
    name = config.choice("lr_scheduler", _SCHEDULERS, "af3")
    lr, warmup = config.number("lr", 0.0018), config.count("warmup_steps", 10)
    period, floor = config.count("decay_every_n_steps", 50_000, low=1), config.number("min_lr_ratio", 0.1)
    stated_total = config.count("max_steps", None, low=1)
    total = context.total_steps() or stated_total
    af3 = config.section("af3_lr_scheduler")
    if name == "constant":
        return context.lr(lr), {"name": "constant"}
    if name == "af3":  # It reads only its own copies of these keys.
        lr, warmup = af3.number("lr", lr), af3.count("warmup_steps", warmup)
    if (steps := context.warmup_steps()) is not None:
        warmup = steps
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


def _finetuning(config: Section, base_lr: float) -> list[Options]:
    key = "finetune_params_with_substring"
    parts = [part.strip() for item in config.each(key, Section.text, []) for part in item.split(",")]
    finetune = config.section("finetune")
    if not parts or not parts[0]:
        return []
    patterns = [f"*{glob.escape(part)}*" for part in parts if part]
    warmup, total = finetune.count("warmup_steps", 1000), finetune.count("max_steps", 20_000, low=1)
    schedule = _cosine(warmup, total, finetune.number("min_lr_ratio", 0.1))
    if finetune.choice("lr_scheduler", _SCHEDULERS[1:], "cosine_annealing") == "constant":
        schedule = {"name": "constant"}
    entry = {"match": patterns, "lr": finetune.number("lr", 0.0018), "schedule": _CLOCK.attach(schedule)}
    finetune.pass_over("decay_every_n_steps")
    finetune.check_all_read()
    return [entry | {"tag": "finetune"}] + (
        [] if base_lr else [{"not": {"tagged": "finetune"}, "exclude": True}]
    )
