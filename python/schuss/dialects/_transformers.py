"""transformers' TrainingArguments, alone or inside TRL's, and what the trainers that build on them share."""

from collections.abc import Mapping
from typing import Any

from schuss.dialects import _deepspeed, _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._hf_optim import adam_arguments, optim_options
from schuss.dialects._matrices import moonlight_muon, split
from schuss.dialects._schedules import Schedule
from schuss.dialects._section import Options, Section
from schuss.dialects._transformers_schedules import Run, has_own_warmup, read_run, trainers_schedule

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
    schedule = trainers_schedule(arguments, rule, run, context)
    recipe = completed(with_decay(rule, arguments, UNDECAYED), arguments, run, schedule, context)
    context.warn_of_unknown(arguments, _harmless_keys.TRANSFORMERS)
    return recipe


def with_decay(rule: Options, arguments: Section, undecayed: Options | None) -> Options:
    """A rule that has a decay already does not take Trainer's, and spares no parameter."""
    decay = arguments.number("weight_decay", 0.0)
    if "weight_decay" in rule:
        return rule
    spared = [undecayed | {"weight_decay": 0.0}] if undecayed else []
    return with_entries(rule, spared) | {"weight_decay": decay}


def with_entries(recipe: Options, entries: list[Options]) -> Options:
    """A trainer's fixed patterns need not fit the model."""
    groups = [*recipe.get("groups", ()), *({**entry, "require": "none"} for entry in entries)]
    return recipe | ({"groups": groups} if groups else {})


def muon_by_names(arguments: Section, adam: Options, not_hidden: list[str], context: Context) -> Options:
    """Muon takes every matrix whose name is not among `not_hidden`, and everything decays."""
    rule = moonlight_muon(adam, context)
    entries = split(rule, {"ndim": 2, "not": {"match": not_hidden}}, context)
    return with_decay(with_entries(rule, entries), arguments, None)


def lora_plus(arguments: Section, embeddings: str) -> list[Options]:
    """The entries of LoRA+: a higher rate for B and for vectors, and its own for the glob `embeddings`."""
    return [
        {"any": [{"match": "*lora_B*"}, {"ndim": 1}], "lr_mult": arguments.number("loraplus_lr_ratio")},
        {"match": embeddings, "lr": arguments.number("loraplus_lr_embedding", 1e-6)},
    ]


def completed(rule: Options, arguments: Section, run: Run, schedule: Schedule, context: Context) -> Options:
    """The rule with the rate, the clipping and whatever a DeepSpeed config puts in their place."""
    clipping = arguments.clipping("max_grad_norm", 1.0)
    recipe = {"rule": rule["rule"], "lr": run.lr, "max_grad_norm": clipping} | rule | {"schedule": schedule}
    if has_own_warmup(rule):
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
