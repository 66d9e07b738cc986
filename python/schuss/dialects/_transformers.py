"""transformers' TrainingArguments, alone or inside TRL's, and what the trainers that build on them share."""

from collections.abc import Mapping
from typing import Any

from schuss._recipe import rule_defaults
from schuss.dialects import _deepspeed, _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._hf_optim import adam_arguments, optim_options
from schuss.dialects._matrices import split
from schuss.dialects._schedules import Schedule
from schuss.dialects._section import Options, Section
from schuss.dialects._transformers_schedules import Run, read_run, trainers_schedule

# What Trainer.get_decay_parameter_names leaves out. It compares names in lower case.
_NORM_AND_BIAS_NAMES = [
    *("*[Bb]ias*", "*[Ll]ayer[Nn]orm*", "*[Rr][Mm][Ss][Nn]orm*"),
    *("[Nn]orm", "[Nn]orm.*", "*[._][Nn]orm", "*[._][Nn]orm.*"),
]
UNDECAYED: Options = {"any": [{"module": "LayerNorm"}, {"match": _NORM_AND_BIAS_NAMES}]}


def translate(document: Mapping[str, Any], context: Context) -> Options:
    arguments = Section(document)
    if "learning_rate" not in arguments.data and "lr" not in context.keywords:
        why = "is absent, so it is Trainer's 5e-5. TRL's trainers have defaults of their own."
        context.warn(arguments, "learning_rate", why)
    rule = optim_options(arguments, context)
    run = read_run(arguments, context)
    schedule = trainers_schedule(arguments, run, context)
    recipe = completed(with_decay(rule, arguments, UNDECAYED), arguments, run, schedule, context)
    context.warn_of_unknown(arguments, _harmless_keys.TRANSFORMERS)
    return recipe


def with_decay(rule: Options, arguments: Section, undecayed: Options | None) -> Options:
    """A rule that has a decay already does not take Trainer's, and spares no parameter."""
    decay = arguments.number("weight_decay", 0.0)
    if "weight_decay" in rule:
        return rule
    return with_entries(rule, [undecayed | {"weight_decay": 0.0}] if undecayed else []) | {
        "weight_decay": decay
    }


def with_entries(recipe: Options, entries: list[Options]) -> Options:
    """A trainer's fixed patterns need not fit the model."""
    groups = [*recipe.get("groups", ()), *({**entry, "require": "none"} for entry in entries)]
    return recipe | ({"groups": groups} if groups else {})


def moonlight_muon(adam: Options, not_hidden: list[str], context: Context) -> Options:
    """The Muon that LLaMA-Factory and axolotl have copied, with its own AdamW for the other parameters."""
    rule = {"rule": "muon", "momentum_sum": True, "adjust_lr_fn": "match_rms_adamw"}
    rule |= {"fallback": context.like(adam) | {"eps_before_correction": True}}
    return with_entries(rule, split(rule, {"ndim": 2, "not": {"match": not_hidden}}, context))


def completed(rule: Options, arguments: Section, run: Run, schedule: Schedule, context: Context) -> Options:
    """The rule with the rate, the clipping and whatever a DeepSpeed config puts in their place."""
    clipping = arguments.number("max_grad_norm", None if "max_grad_norm" in arguments.data else 1.0) or None
    recipe = {"rule": rule["rule"], "lr": run.lr, "max_grad_norm": clipping} | rule | {"schedule": schedule}
    if "warmup_steps" in rule_defaults(rule["rule"]):  # Schedule-Free's own, beside the scheduler's.
        recipe["warmup_steps"] = run.warmup
    is_fp16 = arguments.flag("fp16")
    if not arguments.get("deepspeed"):
        if is_fp16 and "loss_scale" not in context.keywords:
            why = "is left to Trainer's loss scaler. In a loop of your own, pass loss_scale='dynamic'."
            context.warn(arguments, "fp16", why)
        return recipe
    context.fp16 = is_fp16
    auto = adam_arguments(arguments) | {
        "lr": run.lr,
        "weight_decay": arguments.number("weight_decay", 0.0),
        "max_grad_norm": clipping,
        "warmup_steps": run.warmup,
        **({"total_steps": run.length} if run.length else {}),
    }
    with _deepspeed.named_config(arguments, "deepspeed", context) as document:
        return _deepspeed.over_trainer(document, recipe, auto, context)
