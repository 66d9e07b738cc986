"""OLMo's training configs."""

import math
from collections.abc import Mapping
from typing import Any

from schuss.dialects import _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._interpolation import Interpolation
from schuss.dialects._schedules import (
    Clock,
    Schedule,
    need_horizon,
    new_stage,
    ratio,
    sequence,
    shape,
    shifted,
)
from schuss.dialects._section import Options, Section, as_number

_SCHEDULES = (
    "cosine_with_warmup",
    "linear_with_warmup",
    "inverse_sqrt_with_warmup",
    "max_scheduler",
    "cosine_linear_envelope",
    "constant_with_warmup",
    "constant",
)


def translate(document: Mapping[str, Any], context: Context) -> Options:
    interpolation = Interpolation(document)
    config = Section(document, resolve=interpolation.resolve)
    optimizer = config.section("optimizer")
    recipe = _rule(optimizer, context) | _clipping(config, context)
    recipe |= _schedules(config, context, recipe["lr"])
    if interval := optimizer.count("metrics_log_interval", None):
        recipe["metrics_every"] = interval
    # OLMo's trainer writes these back from its config after it has loaded a checkpoint.
    recipe["fixed_fields"] = ["lr", "weight_decay", "max_grad_norm", "max_grad_norm_ratio"]
    if undecayed := _undecayed_roles(optimizer, context):
        recipe["groups"] = [{"role": undecayed, "weight_decay": 0.0}]
    optimizer.check_all_read()
    config.pass_over(*interpolation.referred_to)
    context.warn_of_unknown(config, _harmless_keys.OLMO)
    return recipe


def _rule(optimizer: Section, context: Context) -> Options:
    name = optimizer.choice("name", ("adamw", "lionw", "decoupled_lionw"), "lionw")
    if name == "decoupled_lionw":
        context.warn(optimizer, "name", "is 'decoupled_lionw', an old spelling of 'lionw'.")
    options = {
        "rule": "adamw" if name == "adamw" else "lion",
        "lr": context.lr(optimizer.number("learning_rate", 1e-4)),
        "betas": optimizer.pair("betas", [0.9, 0.95]),
        "weight_decay": optimizer.number("weight_decay", 0.01),
    }
    if name == "adamw":
        options["eps"] = optimizer.number("eps", 1e-5)
    elif "eps" in optimizer:
        context.warn(optimizer, "eps", "has no effect on Lion.")
    optimizer.refuse_if(
        "selective_updates", optimizer.flag("selective_updates"), "updates that pass over zero gradients"
    )
    if optimizer.flag("record_update_metrics"):
        context.warn(
            optimizer, "record_update_metrics", "gives 'update/NAME.norm' in place of 'step/NAME.*'."
        )
    return options


def _undecayed_roles(optimizer: Section, context: Context) -> list[str]:
    norms, embeddings = optimizer.flag("decay_norm_and_bias"), optimizer.flag("decay_embeddings")
    if "no_decay_norm_and_bias" in optimizer:
        context.warn(
            optimizer,
            "no_decay_norm_and_bias",
            "is deprecated, and overrides 'decay_norm_and_bias' and 'decay_embeddings'.",
        )
        norms = embeddings = not optimizer.flag("no_decay_norm_and_bias")
    return ([] if norms else ["norm", "bias", "vector"]) + ([] if embeddings else ["embedding"])


def _clipping(config: Section, context: Context) -> Options:
    norm, adaptive = config.positive("max_grad_norm", None), config.positive("max_grad_norm_ratio", None)
    if adaptive is None:
        return {"max_grad_norm": norm}
    if norm is not None:
        context.warn(config, "max_grad_norm", "has no effect beside 'max_grad_norm_ratio'.")
    return {"max_grad_norm": None, "max_grad_norm_ratio": adaptive}


def _schedules(config: Section, context: Context, lr: float) -> Options:
    scheduler = config.section("scheduler")
    in_tokens = scheduler.choice("units", ("steps", "tokens"), "steps") == "tokens"
    clock = Clock(first_step=1, count_skipped=True, tokens_per_step=_batch(config) if in_tokens else None)
    warmup = int(scheduler.number("t_warmup", 100))
    name = scheduler.choice("name", _SCHEDULES, "cosine_with_warmup")
    if (steps := context.warmup_steps()) is not None:
        warmup = clock.after(steps)
        name = "constant_with_warmup" if name == "constant" else name
    total = _horizon(config, scheduler, clock, context)
    schedules = {"schedule": _rate(name, scheduler, clock, lr, warmup, total)}

    relaxed = scheduler.number("grad_clip_warmup_steps", None)
    factor = scheduler.positive("grad_clip_warmup_factor", None)
    if relaxed is not None and factor is not None:
        schedules["clip_schedule"] = sequence([factor, 1], [int(relaxed)], earlier=True)
    elif relaxed is not None or factor is not None:
        context.warn(scheduler, "grad_clip_warmup_steps", "and 'grad_clip_warmup_factor' work only together.")
    scheduler.check_all_read()

    keeps_trainer = not config.flag("reset_trainer_state")
    keeps_step = config.flag("restore_dataloader", True) and keeps_trainer
    is_reset = config.flag("reset_optimizer_state")
    step = _restart_step(config, context) if is_reset and keeps_step else 0
    context.warn_of_fresh_state(config, "reset_optimizer_state", is_reset and not keeps_step)
    if step or (is_reset and keeps_trainer and not keeps_step):
        schedules = {key: shifted(schedule, clock.after(step)) for key, schedule in schedules.items()}
        rest = shifted(schedules["schedule"], warmup)
        rise = shape("linear", 0, clock.value_at(rest, 0), warmup)
        schedules["schedule"] = sequence([rise, rest], [warmup])
    if not keeps_step:
        schedules["schedule"] = new_stage(schedules["schedule"], config, "load_path")
    return {key: clock.attach(schedule) for key, schedule in schedules.items()}


def _rate(name: str, scheduler: Section, clock: Clock, lr: float, warmup: int, total: int | None) -> Schedule:
    floor = scheduler.number("alpha_f", 0.1)
    start = ratio(scheduler.number("warmup_min_lr", high=lr), lr) if "warmup_min_lr" in scheduler else 0.1
    if name == "constant":
        return {"name": "constant"}
    if name == "constant_with_warmup":
        return clock.named("constant", warmup, initial_ratio=start)
    inverse_sqrt = clock.named("inverse_sqrt", warmup, initial_ratio=start)
    if name == "inverse_sqrt_with_warmup":
        if not warmup:
            scheduler.fail("t_warmup", "is 0, which keeps an inverse square root at 0. Give a warm-up.")
        return inverse_sqrt

    total = need_horizon(total, "'max_duration' is in epochs")
    if name == "cosine_linear_envelope":
        envelope = [shape("linear", 1, 0, total - warmup), shape("cosine", 1, floor, total - warmup)]
        remainder = shape("linear", 0, floor, total - warmup)
        return sequence(
            [shape("linear", start, 1, warmup), {"sum": [{"product": envelope}, remainder]}], [warmup]
        )
    kind = "linear" if name == "linear_with_warmup" else "cosine"
    decay = clock.named(kind, warmup, total, initial_ratio=start, final_ratio=floor)
    return {"max": [decay, inverse_sqrt]} if name == "max_scheduler" and warmup else decay


def _batch(config: Section) -> int:
    sequences = config.count("global_train_batch_size", 512, low=1)
    model = config.section("model")
    length = model.count("max_sequence_length", 1024, low=1)
    model.check_typos()
    return int(sequences * length)


def _horizon(config: Section, scheduler: Section, clock: Clock, context: Context) -> int | None:
    """The length of the schedule in its own unit, unless the run is measured in epochs."""
    config.pass_over("max_duration")
    t_max = scheduler.positive("t_max", None)
    if (steps := context.total_steps()) is not None:
        return clock.after(steps)
    if t_max is not None:
        return int(t_max)
    duration = config.get("max_duration")
    text = "10000" if duration is None else str(duration).strip().lower()
    digits = text.removesuffix("ep").removesuffix("t")
    number = as_number(digits)
    if number is None or number < 1:
        config.fail(
            "max_duration", f"must be steps (1000), tokens (2e12T) or epochs (2ep), but is '{text[:80]}'."
        )
    if text.endswith("ep"):
        return None
    if text == digits:
        return clock.after(int(number))
    return int(number) if clock.tokens_per_step else math.ceil(int(number) / _batch(config))


def _restart_step(config: Section, context: Context) -> int:
    """The step at which a run goes on with a fresh optimizer, and warms up again."""
    step = context.resume_step()
    if step is None:
        config.fail(
            "reset_optimizer_state",
            "warms up again from the step of the checkpoint. Pass that as resume_step, or 0 for a new run.",
        )
    return step
