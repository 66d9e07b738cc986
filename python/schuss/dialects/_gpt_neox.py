"""GPT-NeoX's configs. They have DeepSpeed's sections, but the decay and the schedule are at the top level."""

import math
from collections.abc import Mapping
from typing import Any

from schuss.dialects import _deepspeed, _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._schedules import Schedule, geometric, need_horizon, ratio, sequence, shape
from schuss.dialects._section import Options, Section

_RULES = ("adam", "cpu_adam", "cpu_torch_adam", "lion")
_ABSENT = ("onebitadam", "sm3", "madgrad_wd", "sgd")  # The last is muP's.


def translate(document: Mapping[str, Any], context: Context) -> Options:
    spelt = {str(key).replace("-", "_"): value for key, value in document.items()}
    if len(spelt) < len(document):
        raise ValueError("A key is repeated, with hyphens and with underscores. Keep one.")
    config = Section(spelt)
    config.refuse_if("use_mup", config.flag("use_mup"), "the factors of the package mup")
    config.refuse_if("scheduler", "scheduler" in config, "a second scheduler beside GPT-NeoX's")
    for key in ("finetune", "no_load_optim"):
        context.warn_of_fresh_state(config, key, config.flag(key))
    if config.flag("use_checkpoint_lr_scheduler"):
        context.warn(config, "use_checkpoint_lr_scheduler", "restores only the position, not the definition.")
    engine = _deepspeed.engine_options(_for_deepspeed(config), context)
    recipe = _rule(config, context, is_sharded="shard" in engine) | engine
    recipe |= {
        "weight_decay": config.number("weight_decay", 0.1),
        "schedule": _schedule(config, recipe["lr"], context),
        "fixed_fields": ["lr"],
        "groups": [{"role": ["norm", "bias"], "weight_decay": 0.0}],
    }
    context.warn_of_unknown(config, _harmless_keys.GPT_NEOX + _harmless_keys.DEEPSPEED)
    return recipe


def _rule(config: Section, context: Context, is_sharded: bool) -> Options:
    optimizer = config.section("optimizer", required=True)
    name, params = optimizer.choice("type", (*_RULES, *_ABSENT), "adam"), optimizer.section("params")
    if name in _ABSENT:
        optimizer.fail("type", f"is GPT-NeoX's {name}, which schuss does not have. Choose another optimizer.")
    rule: Options = {"rule": "adamw", "betas": [0.9, 0.999], "eps": 1e-8}
    if name == "lion":  # DeepSpeed's under ZeRO, and otherwise its own.
        rule = {"rule": "lion", "betas": [0.9, 0.999 if is_sharded else 0.99]}
    rule |= params.like(rule) | {"lr": context.lr(params.number("lr", 1e-3))}
    if config.flag("use_bnb_optimizer") and name == "adam":
        rule["state_dtype"] = "int8"
    params.check_all_read()
    context.warn_of_unread(optimizer)
    return rule


def _for_deepspeed(config: Section) -> Options:
    """What GPT-NeoX hands on. `precision` turns a type on, and older files call bfloat16 a type of fp16."""
    handed = {key: config.get(key) for key in ("zero_optimization", "bf16", "amp")}
    fp16 = config.section("fp16")
    by_precision = config.choice("precision", ("fp16", "fp32", "bfloat16"), None) == "fp16"
    is_on = by_precision or (fp16.flag("enabled") and "bf" not in fp16.text("type", "").lower())
    scaling = {key: value for key, value in fp16.data.items() if key not in ("fp16", "type")}
    clipping = config.number("gradient_clipping", 1.0)
    return handed | {"fp16": scaling | {"enabled": is_on}, "gradient_clipping": clipping}


def _schedule(config: Section, lr: float, context: Context) -> Schedule:
    """The first update has the rate of the second."""
    steps, share = config.count("train_iters", None, low=1), config.number("lr_decay_fraction", None, high=1)
    stated = config.count("lr_decay_iters", None, low=1) or (
        steps and max(math.floor(steps * (share or 1)), 1)
    )
    total = need_horizon(
        context.total_steps() or stated, "there is neither 'lr_decay_iters' nor 'train_iters'"
    )
    warmup = context.warmup(config.number("warmup", 0.01, high=1) * total)
    floor, length = ratio(config.number("min_lr", 0.0), lr), max(total - warmup, 1e-9)
    falls = {
        "linear": {"max": [floor, shape("linear", 1, 0, length)]},
        "cosine": shape("cosine", 1, floor, length),
        "exponential": {"max": [floor, geometric(math.exp(-0.693), length)]},
        "constant": 1,
    }
    fall = falls[config.choice("lr_decay_style", falls, "linear")]
    rise = {"max": [1 / max(warmup, 1), shape("linear", 0, 1, warmup)]}
    return sequence([rise, fall], [warmup], earlier=True)
