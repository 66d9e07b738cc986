"""Megatron-DeepSpeed's flags."""

from collections.abc import Mapping
from typing import Any

from schuss.dialects import _deepspeed, _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._megatron_rules import RULE_FLAGS, rule_and_groups
from schuss.dialects._megatron_schedules import schedules
from schuss.dialects._section import Options, Section

_SCALE_FLAGS = (
    "--loss-scale",
    "--initial-loss-scale",
    "--min-loss-scale",
    "--loss-scale-window",
    "--hysteresis",
)
# Flags that only some rules, schedules or precisions read.
_SOMETIMES_READ = (
    *RULE_FLAGS,
    *("--constant-lr", "--lr-cooldown-fraction", "--lr-constant-fraction", "--timescale"),
    *("--lr-constant-tokens", "--lr-cooldown-tokens"),
    *("--lr_constant_plus_cooldown", "--lr_constant_plus_cooldown_frac"),
    *("--weight-decay", "--clip-grad", "--deepspeed_config", *_SCALE_FLAGS),
)
# A flag that starts like this concerns the optimizer, so it cannot be passed over. Other forks have more.
_OURS = (
    *("--lr-", "--adam-", "--decoupled-", "--weight-decay-", "--no-weight-decay", "--wd-", "--clip-"),
    *("--optimizer-", "--exp-avg-", "--muon-", "--galore-", "--use-precision-aware-optimizer"),
)


def translate(document: Mapping[str, Any], context: Context) -> Options:
    flags = Section(document)
    if "--warmup" in flags:
        flags.fail("--warmup", "was removed from Megatron. Use --lr-warmup-fraction.")
    recipe = rule_and_groups(flags, context)
    groups = recipe.pop("groups")
    recipe |= schedules(flags, context, recipe.pop("weight_decay", 0.01))
    if recipe["rule"] == "adam" and recipe["weight_decay"]:
        context.warn(
            flags,
            "--optimizer",
            "is adam, which in Megatron-DeepSpeed adds the decay to the gradient. For the decoupled decay "
            "that Megatron-LM means by that word, use adamw.",
        )
    recipe |= _placement(flags)
    recipe |= _from_deepspeed(flags, context) if flags.flag("--deepspeed") else _clipping_and_scaling(flags)
    recipe |= _resuming(flags, context)
    if recipe["rule"] == "galore_adamw8bit_per_layer" and context.keywords.get("in_backward", True):
        _update_in_backward(recipe, flags, context)
    if flags.flag("--log-num-zeros-in-grad"):
        recipe["metrics_every"] = flags.count("--log-interval", 100, low=1)
    recipe["groups"] = groups + _head(flags, context)
    if "--step-batch-size-schedule" in flags:
        why = "is not read: the schedule counts --global-batch-size samples in every step."
        context.warn(flags, "--step-batch-size-schedule", why)

    unused = [flag for flag in flags.unread() if flag in _SOMETIMES_READ]
    for flag in unused:
        context.warn(flags, flag, "has no effect with these flags.")
    flags.pass_over(*_SOMETIMES_READ)
    context.warn_of_unknown(flags, _harmless_keys.MEGATRON)
    for flag in flags.unread():
        flags.refuse_if(flag, flag.startswith(_OURS), "a setting of another fork of Megatron")
    return recipe


def _head(flags: Section, context: Context) -> list[Options]:
    factor = flags.number("--head-lr-mult", 1.0)
    if factor == 1:
        return []
    why = "scales the rate of any module named 'head', as in vision fine-tuning. Pretraining ignores it."
    context.warn(flags, "--head-lr-mult", why)
    return [{"match": ["head.*", "*.head.*"], "require": "none", "lr_mult": factor, "tag": "head"}]


def _update_in_backward(recipe: Options, flags: Section, context: Context) -> None:
    """Each gradient is used and freed as it arrives, before a buffer or a global norm could have it."""
    recipe.pop("main_grad", None)
    if recipe["max_grad_norm"] and "max_grad_norm" not in context.keywords:
        context.warn(
            flags,
            "--optimizer",
            f"updates each layer before the gradient's norm is known, so the clipping at "
            f"{recipe['max_grad_norm']:g} is off. Set that threshold to 0, or use galore_adamw8bit to clip.",
        )
    recipe["max_grad_norm"] = None


def _placement(flags: Section) -> Options:
    switches = {
        "--use-distributed-optimizer": "shard",
        "--cpu-optimizer": "offload",
        "--create-moe-param-group": "moe_groups",
    }
    return {option: True for flag, option in switches.items() if flags.flag(flag)}


def _clipping_and_scaling(flags: Section) -> Options:
    options = {"max_grad_norm": flags.number("--clip-grad", 1.0) or None, "main_grad": True}
    half = flags.only_one("--fp16", "--bf16")
    if (half or flags.flag("--use-distributed-optimizer")) and flags.number("--loss-scale", 0):
        options["loss_scale"] = flags.number("--loss-scale")
    elif flags.flag("--fp16"):
        options["loss_scale"] = {
            "style": "megatron",
            "initial": flags.positive("--initial-loss-scale", 2.0**32),
            "window": flags.count("--loss-scale-window", 1000, low=1),
            "hysteresis": flags.count("--hysteresis", 2, low=1),
            "min": flags.positive("--min-loss-scale", 1.0),
        }
    return options


def _from_deepspeed(flags: Section, context: Context) -> Options:
    """With --deepspeed, its JSON decides on clipping, loss scaling and placement."""
    if "--deepspeed_config" not in flags:
        flags.check_typos()
        flags.fail("--deepspeed", "takes clipping and loss scaling from a file. Add --deepspeed_config FILE.")
    context.fp16 = flags.only_one("--fp16", "--bf16") == "--fp16"
    with _deepspeed.named_config(flags, "--deepspeed_config", context) as document:
        return _deepspeed.engine_options(document, context)


def _resuming(flags: Section, context: Context) -> Options:
    saved = "--use-checkpoint-opt_param-scheduler"
    if flags.only_one("--override-opt_param-scheduler", saved) == saved:
        context.warn(flags, saved, "restores only the position: these flags define the schedule.")
    if flags.flag("--no-load-lr-state"):
        why = "has no effect, as in Megatron. A load takes the rate from the flags, and the saved position."
        context.warn(flags, "--no-load-lr-state", why)
    for flag in ("--finetune", "--no-load-optim"):
        context.warn_of_fresh_state(flags, flag, flags.flag(flag))
    return {"fixed_fields": ["lr", "weight_decay"]}
