"""OLMo-core's saved experiment configs, in the current layout and that of 1.x."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from schuss._recipe import Recipe
from schuss.dialects import _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._olmo_core_callbacks import BatchPhase, Callbacks, batch_phases, batch_size
from schuss.dialects._olmo_core_schedules import SchedulerReader, kind_of
from schuss.dialects._schedules import Clock, Schedule, new_stage, sequence, shifted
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
    "schuss": "SchussConfig",
}
_DEFAULTS: dict[str, Options] = {
    "adamw": {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01},
    "adam": {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8},
    "lion": {"lr": 1e-4, "betas": [0.9, 0.99], "weight_decay": 0.0},
}
_MUON = {"lr": 0.01, "mu": 0.95, "weight_decay": 0.1, "nesterov": False}
_MATRIX_DEFAULTS: dict[str, Options] = {
    "muon": _MUON,
    "normuon": _MUON | {"muon_beta2": 0.95},
    "dion": {"lr": 0.01, "mu": 0.95, "weight_decay": 0.1, "rank_fraction": 1.0, "rank_multiple_of": 1},
}
_CONSTANT = {"type": "constant"}
# Our Muon has torch's names.
_IN_MUON = {"mu": "momentum", "adjust_lr": "adjust_lr_fn", "epsilon": "eps"}


def translate(document: Mapping[str, Any], context: Context) -> Options:
    config = Section(document)
    trainer = config.section("trainer")
    callbacks = Callbacks(trainer)
    if "train_module" in config:
        holder = config.section("train_module")
        optim = holder.section("optim", required=True)
        scheduled, clipped = holder, holder
        for key in ("reset_optimizer_states_on_load", "reset_optimizer_states_on_resume"):
            context.warn_of_fresh_state(holder, key, holder.flag(key))
    elif "optim" in config:
        optim = config.section("optim")
        scheduled, clipped = callbacks.find("SchedulerCallback"), callbacks.find("GradClipperCallback")
    else:
        optim, config = Section(document), Section({})
        scheduled, clipped = config, config

    is_ours = kind_of(optim, OPTIMIZERS) == "schuss"
    recipe = _own_recipe(optim, context) if is_ours else _rule(optim, context)
    recipe["max_grad_norm"] = clipped.positive("max_grad_norm", None) or recipe.get("max_grad_norm")
    fixed = optim.each("fixed_fields", Section.text, ["initial_lr"])
    _fix_fields(recipe, [*recipe.get("fixed_fields", ()), *fixed])
    overrides = optim.sections("group_overrides", [])
    entries = [*recipe.pop("groups", ()), *(_override(o, recipe, context, is_ours) for o in overrides)]
    optim.check_all_read()

    batches = batch_phases(callbacks.find("BatchSizeSchedulerCallback"), config)
    if batches and recipe["rule"] not in ("adam", "adamw"):
        optim.fail(None, "is no Adam, the only rule whose rate OLMo-core adjusts to the batch size.")
    if "scheduler" in scheduled or batches:
        if recipe.get("schedule"):
            optim.fail("recipe", "has a 'schedule', but the trainer schedules the rate too. Keep one.")
        scheduler = scheduled.section("scheduler") if "scheduler" in scheduled else Section(_CONSTANT)
        recipe["schedule"] = _schedule(config, trainer, scheduler, batches, recipe["lr"], context)
        for entry in entries:
            # An absolute floor is another ratio of another rate.
            own = _schedule(config, trainer, scheduler, batches, (recipe | entry)["lr"], context)
            if own != recipe["schedule"]:
                entry["schedule"] = own
        if not trainer.flag("load_trainer_state", True):
            recipe["schedule"] = new_stage(recipe["schedule"], trainer, "load_path")
    context.warn_of_fresh_state(trainer, "load_optim_state", not trainer.flag("load_optim_state", True))
    callbacks.warn_of_unknown(context)
    for section in (config, trainer, scheduled, clipped):
        context.warn_of_unknown(section, _harmless_keys.OLMO_CORE)
    if "fallback" in recipe and not is_ours:
        entries = [*_matrix_entries(recipe["rule"], entries), *entries]
    return recipe | ({"groups": entries} if entries else {})


def _fix_fields(recipe: Options, fields: list[str]) -> None:
    ours = {"initial_lr": "lr"} | (_IN_MUON if recipe["rule"] == "muon" else {})
    fixed = recipe["fixed_fields"] = list(dict.fromkeys(ours.get(field, field) for field in fields))
    if "fallback" in recipe and "betas" in fixed:
        recipe["fallback"]["fixed_fields"] = [key for key in fixed if key in ("lr", "weight_decay", "betas")]
        fixed.remove("betas")


def _own_recipe(optim: Section, context: Context) -> Options:
    """Of a schuss.olmo_core.SchussConfig."""
    recipe = Recipe(optim.section("recipe").data).to_dict()
    optim.pass_over("compile")
    recipe["lr"] = context.lr(optim.number("lr", None) if "lr" in optim else recipe.get("lr"))
    if recipe["lr"] is None:
        optim.fail("lr", "is missing, here and in the recipe. Give the peak learning rate.")
    return recipe


def _rule(optim: Section, context: Context) -> Options:
    kind = kind_of(optim, OPTIMIZERS)
    rule = kind.removeprefix("skip_step_").replace("_", "")
    if rule in _MATRIX_DEFAULTS:
        return _matrix_rule(rule, optim, context)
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


def _matrix_rule(rule: str, optim: Section, context: Context) -> Options:
    options: Options = {"rule": rule} | _MATRIX_DEFAULTS[rule] | optim.like(_MATRIX_DEFAULTS[rule])
    options["lr"] = context.lr(options["lr"])
    optim.pass_over("compile")
    if rule != "dion":
        absent = "none" if "adjust_lr" in optim.data else "rms_norm"
        options["adjust_lr"] = optim.choice("adjust_lr", ("rms_norm", "spectral_norm"), absent)
        if optim.flag("flatten"):
            options["flatten"] = True
        if optim.flag("cautious_wd"):  # The dion package gives it to its AdamW too.
            options["cautious_wd"] = True
        optim.pass_over("use_triton")
    if rule == "muon":
        options |= {"momentum_sum": True, "ns_coefficients": "you", "epsilon": 1e-8}
        options = {_IN_MUON.get(key, key): value for key, value in options.items()}
    return options | {"fallback": context.like({"betas": optim.pair("betas", [0.9, 0.95])})}


def _matrix_entries(rule: str, overrides: list[Options]) -> list[Options]:
    """What OLMo-core's own groups add to the split into hidden matrices and the rest."""
    entries: list[Options] = [{"role": "embedding", "weight_decay": 0.0}]
    if rule == "dion":
        own_rate = [{"match": override["match"]} for override in overrides if "lr" in override]
        entries.append({"role": "lm_head", **({"not": own_rate} if own_rate else {}), "width_power": -0.5})
    return entries


def _override(override: Section, recipe: Options, context: Context, is_ours: bool) -> Options:
    opts = override.section("opts")
    known = {"lr": 0.0, "weight_decay": 0.0} | _DEFAULTS.get(recipe["rule"], {})
    if recipe["rule"] in ("adam", "adamw") and "skip_sigma" not in recipe:  # torch's classes read these too
        known |= {"amsgrad": False, "maximize": False}
    options = opts.like(known)
    if is_ours:  # Any option may be set, and the recipe checks it.
        options |= {key: opts.get(key) for key in opts.unread() if key != "initial_lr"}
    if "initial_lr" in opts:
        options["lr"] = opts.number("initial_lr")
    if "fallback" in recipe:
        opts.check_all_read()
    context.warn_of_unread(opts)
    entry = {"match": override.each("params", Section.text), "exclusive": True, **options}
    override.pass_over("_CLASS_")
    override.check_all_read()
    return entry


def _schedule(
    config: Section,
    trainer: Section,
    scheduler: Section,
    batches: list[BatchPhase],
    lr: float,
    context: Context,
) -> Schedule:
    """Each batch size has its own peak rate and horizon. Absolute floors stay where they are."""
    in_tokens = scheduler.choice("units", ("steps", "tokens"), "steps") == "tokens"
    sizes: int | list[Any] | None = batch_size(config) if in_tokens else None
    if in_tokens and batches:
        sizes = [*([b.steps - a.steps, a.size] for a, b in itertools.pairwise(batches)), batches[-1].size]
    clock = Clock(first_step=1, count_skipped=True, tokens_per_step=sizes)
    reader = SchedulerReader(clock, context)
    if not batches:
        return clock.attach(reader.read(scheduler, lr, _horizon(config, trainer, None, clock, context)))
    stages = []
    for phase in batches:
        factor = math.sqrt(phase.size / batch_size(config))
        own = reader.read(scheduler, factor * lr, _horizon(config, trainer, phase, clock, context))
        stages.append(shifted({"product": [factor, own]}, clock.after(phase.steps)))
    return clock.attach(sequence(stages, [clock.after(phase.steps) for phase in batches[1:]], earlier=True))


def _horizon(
    config: Section, trainer: Section, phase: BatchPhase | None, clock: Clock, context: Context
) -> int | None:
    """The length of the run in the schedule's unit, if the batch size stayed. None if it is in epochs."""
    if (steps := context.total_steps()) is not None:
        return clock.after(steps)
    if "max_duration" not in trainer:
        trainer.check_typos()
        return None
    duration = trainer.section("max_duration")
    unit = duration.choice("unit", ("steps", "tokens", "epochs"))
    value: int = duration.count("value", low=1)
    context.warn_of_unknown(duration, "_CLASS_")
    if unit == "epochs":
        return None
    if (unit == "tokens") == (clock.tokens_per_step is not None):
        return value
    phase = phase or BatchPhase(0, 0, batch_size(config))
    if unit == "tokens":
        return phase.steps + math.ceil(max(value - phase.tokens, 0) / phase.size)
    return phase.tokens + max(value - phase.steps, 0) * phase.size
