"""OLMo-core's saved experiment configs, in the current layout and that of 1.x."""

import math
from collections.abc import Mapping
from typing import Any

from schuss.dialects._context import Context
from schuss.dialects._olmo_core_schedules import SchedulerReader, kind_of
from schuss.dialects._schedules import Clock, Schedule
from schuss.dialects._section import Options, Section

OPTIMIZERS = {
    "adamw": "AdamWConfig",
    "adam": "AdamConfig",
    "skip_step_adamw": "SkipStepAdamWConfig",
    "lion": "LionConfig",
    "skip_step_lion": "SkipStepLionConfig",
    "muon": "MuonConfig",
    "nor_muon": "NorMuonConfig",
    "dion": "DionConfig",
    "noop": "NoOpConfig",
}
_DEFAULTS: dict[str, Options] = {
    "adamw": {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01},
    "adam": {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8},
    "lion": {"lr": 1e-4, "betas": [0.9, 0.99], "weight_decay": 0.0},
}


def translate(document: Mapping[str, Any], context: Context) -> Options:
    config = Section(document)
    if "train_module" in config:
        holder = config.section("train_module")
        optim = holder.section("optim", required=True)
        scheduled, clipped = holder, holder
    elif "optim" in config:
        optim = config.section("optim")
        scheduled, clipped = _callback(config, "SchedulerCallback"), _callback(config, "GradClipperCallback")
    else:
        optim, config = config, Section({})
        scheduled, clipped = config, config

    recipe = _rule(optim, context)
    recipe["max_grad_norm"] = clipped.positive("max_grad_norm", None)
    fixed = optim.each("fixed_fields", Section.text, ["initial_lr"])
    recipe["fixed_fields"] = list(dict.fromkeys("lr" if field == "initial_lr" else field for field in fixed))
    entries = [_override(override, recipe, context) for override in optim.sections("group_overrides", [])]
    optim.check_all_read()

    if "scheduler" in scheduled:
        scheduler = scheduled.section("scheduler")
        recipe["schedule"] = _schedule(config, scheduler, recipe["lr"], context)
        for entry in entries:
            # An absolute floor is another ratio of another rate.
            own = _schedule(config, scheduler, (recipe | entry)["lr"], context)
            if own != recipe["schedule"]:
                entry["schedule"] = own
    for section in (config, scheduled, clipped):
        section.check_typos()
    return recipe | ({"groups": entries} if entries else {})


def _callback(config: Section, class_name: str) -> Section:
    """The callback that held a setting in 1.x, whatever it is called."""
    callbacks = config.section("trainer").section("callbacks")
    key = "scheduler" if class_name == "SchedulerCallback" else "max_grad_norm"
    found = []
    for name in callbacks.data:
        callback = callbacks.section(name)
        stated = callback.text("_CLASS_", None)
        if (stated.endswith(class_name) if stated else key in callback) and callback.flag("enabled", True):
            found.append(callback)
    if len(found) > 1:
        found[0].fail(None, f"and '{found[1].name()}' are both a {class_name}. Keep one.")
    return found[0] if found else Section({})


def _rule(optim: Section, context: Context) -> Options:
    kind = kind_of(optim, OPTIMIZERS)
    rule = kind.removeprefix("skip_step_")
    if rule not in _DEFAULTS:
        optim.fail(None, f"is a {OPTIMIZERS[kind]}, which schuss does not have. Choose another optimizer.")
    options: Options = {"rule": rule} | _DEFAULTS[rule] | optim.like(_DEFAULTS[rule])
    options["lr"] = context.lr(options["lr"])
    optim.pass_over("compile", "foreach", "fused")
    if kind != rule:
        options["skip_sigma"] = optim.positive("sigma_factor", 6)
        options["skip_window"] = optim.count("rolling_interval_length", 128, low=1)
    if kind == "skip_step_adamw":
        stuck = not optim.flag("step_increment_bugfix", True)
        optim.refuse_if("step_increment_bugfix", stuck, "a step count that stays at 0")
        if optim.choice("dtype", ("float32", "bfloat16"), None) == "bfloat16":
            options["state_dtype"] = "bf16"
    return options


def _override(override: Section, recipe: Options, context: Context) -> Options:
    opts = override.section("opts")
    known = {"weight_decay": 0.0} | _DEFAULTS[recipe["rule"]]
    if recipe["rule"] != "lion" and "skip_sigma" not in recipe:  # torch's classes, which read these too
        known |= {"amsgrad": False, "maximize": False}
    options = opts.like(known)
    if "initial_lr" in opts:
        options["lr"] = opts.number("initial_lr")
    context.warn_of_unread(opts)
    entry = {"match": override.each("params", Section.text), "exclusive": True, **options}
    override.pass_over("_CLASS_")
    override.check_all_read()
    return entry


def _schedule(config: Section, scheduler: Section, lr: float, context: Context) -> Schedule:
    in_tokens = scheduler.choice("units", ("steps", "tokens"), "steps") == "tokens"
    clock = Clock(first_step=1, count_skipped=True, tokens_per_step=_batch(config) if in_tokens else None)
    return clock.attach(SchedulerReader(clock, context).read(scheduler, lr, _horizon(config, clock, context)))


def _batch(config: Section) -> int:
    return int(config.section("data_loader").count("global_batch_size", low=1))


def _horizon(config: Section, clock: Clock, context: Context) -> int | None:
    """The length of the run in the schedule's unit, unless it is measured in epochs."""
    if (steps := context.total_steps()) is not None:
        return clock.after(steps)
    trainer = config.section("trainer")
    if "max_duration" not in trainer:
        trainer.check_typos()
        return None
    duration = trainer.section("max_duration")
    unit = duration.choice("unit", ("steps", "tokens", "epochs"))
    value: int = duration.count("value", low=1)
    if unit == "tokens":
        return value if clock.tokens_per_step else math.ceil(value / _batch(config))
    return clock.after(value) if unit == "steps" else None
