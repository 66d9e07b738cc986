"""torchtitan's job configs, which up to release 0.2 are TOML files."""

import math
from collections.abc import Mapping
from typing import Any

from schuss.dialects import _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._schedules import Clock, Schedule, sequence, shape
from schuss.dialects._section import Options, Section

_BF16_STATE = "fused_opt_states_bf16"


def translate(document: Mapping[str, Any], context: Context) -> Options:
    config = Section(document)
    optimizer, training = config.section("optimizer"), config.section("training")
    threshold = math.inf if training.get("max_norm") == math.inf else training.positive("max_norm", 1.0)
    recipe = {
        "rule": optimizer.choice("name", ("AdamW", "Adam"), "AdamW").lower(),
        "lr": context.lr(optimizer.number("lr", 8e-4)),
        "betas": [optimizer.number("beta1", 0.9), optimizer.number("beta2", 0.95)],
        "eps": optimizer.number("eps", 1e-8),
        "weight_decay": optimizer.number("weight_decay", 0.1),
        "max_grad_norm": threshold,
        "schedule": Clock(count_skipped=True).attach(_schedule(config, training, context)),
    }
    if optimizer.choice("implementation", ("fused", "foreach", "for-loop", _BF16_STATE), None) == _BF16_STATE:
        recipe["state_dtype"] = "bf16"
    if training.choice("dtype", ("float32", "bfloat16"), None) == "bfloat16":
        recipe |= {"state_dtype": "bf16", "master": "none"}
    if optimizer.flag("early_step_in_backward"):
        recipe |= {"in_backward": True, "max_grad_norm": None}
        if "max_norm" in training:
            context.warn(training, "max_norm", "has no effect beside 'early_step_in_backward'.")
    if config.section("checkpoint").get("exclude_from_loading"):
        why = "is left to the training loop. For a new schedule on saved moments, give it a 'stage'."
        context.warn(config, "checkpoint.exclude_from_loading", why)
    optimizer.pass_over("fused")
    optimizer.check_all_read()
    context.warn_of_unknown(training, _harmless_keys.TORCHTITAN_TRAINING)
    context.warn_of_unknown(config, _harmless_keys.TORCHTITAN)
    return recipe


def _schedule(config: Section, training: Section, context: Context) -> Schedule:
    """The warm-up counts this step, and the decay does not."""
    scheduler = config.section("lr_scheduler")
    steps, own = training.count("steps", 10_000, low=1), scheduler.count("total_steps", None, low=1)
    total = context.total_steps() or own or steps
    if "warmup_steps" in training:
        training.fail("warmup_steps", "is from before release 0.1. Move it to [lr_scheduler].")
    warmup = min(context.warmup(scheduler.count("warmup_steps", 200)), total)
    share = scheduler.number("decay_ratio", None, high=1)
    decay = total - warmup if share is None else min(round(total * share), total - warmup)
    floor = scheduler.number(context.spelling(scheduler, "min_lr_factor", "lr_min"), 0.0)
    kind = scheduler.choice("decay_type", ("linear", "sqrt", "cosine"), "linear")
    scheduler.check_all_read()
    fall = shape("power", 1, floor, decay, exponent=0.5) if kind == "sqrt" else shape(kind, 1, floor, decay)
    rise = shape("linear", 1 / max(warmup, 1), 1, warmup - 1)
    return sequence([rise, fall], [total - decay]) if decay else rise
