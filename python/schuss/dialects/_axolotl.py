"""axolotl's configs, which rename some of Trainer's arguments and add to them."""

import glob
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from schuss.dialects import _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._hf_optim import adam_arguments, optim_options
from schuss.dialects._schedules import Clock, Schedule, sequence, shape
from schuss.dialects._section import Options, Section
from schuss.dialects._transformers import (
    UNDECAYED,
    completed,
    lora_plus,
    muon_by_names,
    with_decay,
    with_entries,
)
from schuss.dialects._transformers_schedules import NAMES, Run, rate_and_length, read_run, trainers_schedule

_EMBEDDINGS = ["*embed_tokens*", "*lm_head*", "*modules_to_save.default.weight"]


def translate(document: Mapping[str, Any], context: Context) -> Options:
    # Its configs list many keys without a value, which stands for the default.
    arguments = Section({key: value for key, value in document.items() if value is not None})
    if "lr" not in context.keywords:
        arguments.number("learning_rate")
    for key in ("relora", "relora_steps", "jagged_restart_steps"):
        arguments.refuse_if(key, bool(arguments.get(key)), "ReLoRA's restarts")
    rule, run = _rule(arguments, context), _run(arguments, context)
    recipe = completed(rule, arguments, run, _schedule(arguments, rule, run, context), context)
    context.warn_of_unknown(arguments, _harmless_keys.TRANSFORMERS + _harmless_keys.AXOLOTL)
    return recipe


def _rule(arguments: Section, context: Context) -> Options:
    if arguments.text("optimizer", "").strip().lower() == "muon":
        adam = adam_arguments(arguments)
        if not ("adam_beta1" in arguments and "adam_beta2" in arguments):
            adam["betas"] = [0.95, 0.95]
        return muon_by_names(arguments, adam, _EMBEDDINGS, context)
    rule = optim_options(arguments, context, "optimizer")
    if "loraplus_lr_ratio" not in arguments:
        return with_entries(with_decay(rule, arguments, UNDECAYED), _own_rates(arguments))
    if arguments.number("weight_decay", 0.0):
        context.warn(arguments, "weight_decay", "has no effect beside 'loraplus_lr_ratio', as in axolotl.")
    return with_entries(rule | {"weight_decay": 0.0}, lora_plus(arguments, "*.lora_embedding_[AB].*"))


def _own_rates(arguments: Section) -> list[Options]:
    """With any rate of their own, embeddings stop decaying. The first of `lr_groups` that fits wins."""
    key = arguments.only_one("embedding_lr_scale", "embedding_lr")
    groups = arguments.sections("lr_groups", [])
    if key is None and not groups:
        return []
    entries = []
    for group in reversed(groups):
        globs = [f"*{glob.escape(part)}*" for part in group.each("modules", Section.text)]
        others = [*UNDECAYED["any"], {"match": _EMBEDDINGS}]
        entries.append({"match": globs, "not": others, "lr": group.number("lr"), "tag": group.text("name")})
        group.check_all_read()
    rate = {"lr" if key == "embedding_lr" else "lr_mult": arguments.positive(key)} if key else {}
    return [*entries, {"match": _EMBEDDINGS, "weight_decay": 0.0, **rate}]


def _run(arguments: Section, context: Context) -> Run:
    run = rate_and_length(arguments, context)
    key = arguments.only_one("warmup_steps", "warmup_ratio")
    if (steps := context.warmup_steps()) is not None:
        return replace(run, warmup=steps)
    if key == "warmup_steps":
        warmup = read_run(arguments, context).warmup
    elif key:
        share = arguments.number(key, high=1)
        warmup = math.floor(share * run.total) if share else 0
    else:
        is_constant = str(arguments.get("lr_scheduler")).strip().lower() == "constant"
        warmup = 0 if is_constant else min(math.floor(0.03 * run.total), 100)
    return replace(run, warmup=2 if warmup == 1 else warmup)


def _schedule(arguments: Section, rule: Options, run: Run, context: Context) -> Schedule:
    name = arguments.choice("lr_scheduler", NAMES, "cosine", lacking=("one_cycle", "rex"))
    if name == "cosine" and arguments.flag("lr_quadratic_warmup"):
        rise = shape("power", 0, 1, run.warmup, exponent=2)
        return sequence([rise, shape("cosine", 1, 0, run.total - run.warmup)], [run.warmup])
    if name == "cosine" and (floor := arguments.number("cosine_min_lr_ratio", 0.0, high=1)):
        end = math.floor(run.total * (arguments.number("cosine_constant_lr_ratio", 0.0, high=1) or 1))
        return Clock().named("cosine", run.warmup, max(end, 1), final_ratio=floor)
    return trainers_schedule(arguments, rule, run, context, "lr_scheduler", "cosine")
