"""The Cerebras Model Zoo's configs, in the layouts of version 1 and of version 2."""

from collections.abc import Mapping
from typing import Any

from schuss.dialects import _harmless_keys
from schuss.dialects._cerebras_mup import mup_entries
from schuss.dialects._cerebras_schedules import Scheduler, named_section, read_v1, read_v2
from schuss.dialects._context import Context
from schuss.dialects._section import Options, Section, is_list, suggestion
from schuss.dialects._torch_rules import torch_rule

_ADAM = {"betas": [0.9, 0.999], "eps": 1e-6, "weight_decay": 0.0, "amsgrad": False}
_RULES: dict[str, Options] = {
    "AdamW": {"rule": "adamw", **_ADAM},
    "Adam": {"rule": "adam", **_ADAM},
    "SGD": {"rule": "sgd", "momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0, "nesterov": False},
    "Lion": {"rule": "lion", "betas": [0.9, 0.99], "weight_decay": 0.0},
    "Adafactor": {
        "rule": "adafactor",
        "eps": [1e-30, 1e-3],
        "clip_threshold": 1.0,
        "decay_rate": -0.8,
        "weight_decay": 0.0,
        "scale_parameter": True,
        "relative_step": False,
        "warmup_init": False,
    },
    "Adadelta": torch_rule("Adadelta"),
    "Adagrad": torch_rule("Adagrad") | {"eps": 1e-6},
    "Adamax": torch_rule("Adamax") | {"eps": 1e-6},
    "ASGD": torch_rule("ASGD"),
    "NAdam": torch_rule("NAdam"),
    "RAdam": torch_rule("RAdam") | {"eps": 1e-6},
    "RMSprop": torch_rule("RMSprop"),
    "Rprop": torch_rule("Rprop"),
}
# Cerebras' Lamb caps the norm of the weights, and its Muon has another momentum and decay.
_ABSENT = ("Lamb", "Muon")


def translate(document: Mapping[str, Any], context: Context) -> Options:
    config = Section(document)
    if "trainer" in config:
        phase = _only_phase(config)
        root = phase.section("init", required=True)
        context.warn_of_unknown(phase, "fit validate validate_all")
        context.warn_of_unknown(config, "")
        name, optimizer = named_section(root.section("optimizer", required=True), (*_RULES, *_ABSENT))
        optimizer = _with_optim_params(optimizer)
        schedulers = read_v2(root, context)
        precision = root.section("precision")
        is_fp16 = precision.flag("enabled", True) and _fp16_type(precision)
    else:
        root = config
        precision = optimizer = _with_optim_params(config.section("optimizer", required=True))
        name = optimizer.choice("optimizer_type", (*_RULES, *_ABSENT))
        schedulers = read_v1(optimizer, context)
        model = config.section("model")
        # Before 'fp16_type', mixed precision meant float16 unless 'use_bfloat16' was set.
        default = "float16" if model.flag("use_bfloat16", None) is False else "bfloat16"
        is_fp16 = model.flag("mixed_precision") and _fp16_type(model, default)
        optimizer.pass_over("log_summaries", "grad_accum_steps")
    if name in _ABSENT:
        raise ValueError(f"The optimizer is Cerebras' {name}, which schuss does not have. Choose another.")

    recipe = _rule(name, optimizer, context) | _clipping(precision) | _loss_scale(precision, is_fp16)
    tags = [_tag_entry(item) for item in optimizer.sections("params", [])]
    overall, entries = _scheduled(schedulers, [entry["tag"] for entry in tags])
    recipe |= overall
    if tagged := next((one for one in schedulers if one.tags and one.key == "lr"), None):
        why = "and any other scheduler with tags have their own rates and lengths"
        context.warn_of_keywords(tagged.section, None, why, "lr", "total_steps", "warmup_steps")
    if not any(scheduler.key == "lr" and not scheduler.tags for scheduler in schedulers):
        recipe["lr"] = optimizer.number(optimizer.only_one("lr", "learning_rate") or "lr", 0.1)
    optimizer.pass_over("lr", "learning_rate")
    if schedulers:
        recipe["fixed_fields"] = sorted({scheduler.key for scheduler in schedulers})
    mup = mup_entries(optimizer, root.section("model"))
    if mup and not tags:
        recipe["strict"] = False  # Cerebras accepts a muP group that matches nothing, but no such tag.
    undecayed = {"any": [{"match": "*bias*"}, {"role": "norm"}], "weight_decay": 0.0}

    context.warn_of_unread(optimizer)
    if precision is not optimizer:
        context.warn_of_unknown(precision, "fp16_type log_loss_scale precision_opt_level")
    for callback in root.sections("callbacks", []):
        context.warn_of_unknown(callback, _harmless_keys.CEREBRAS_CALLBACKS)
    context.warn_of_unknown(root, _harmless_keys.CEREBRAS)
    return recipe | {"groups": [*tags, *entries, undecayed, *mup]}


def _only_phase(config: Section) -> Section:
    phases = config.sections("trainer")
    if len(phases) != 1:
        config.fail("trainer", f"has {len(phases)} phases, but a recipe is one. Keep one phase.")
    if not is_list(config.get("trainer")):
        return config.section("trainer")
    return phases[0].section("trainer") if "trainer" in phases[0] else phases[0]


def _with_optim_params(optimizer: Section) -> Section:
    inner = optimizer.section("optim_params").data
    for key in inner.keys() & optimizer.data.keys():
        optimizer.fail(key, "is repeated in 'optim_params'. Keep one.")
    outer = {key: value for key, value in optimizer.data.items() if key != "optim_params"}
    return Section({**outer, **inner}, optimizer.keys)


def _fp16_type(section: Section, default: str = "bfloat16") -> bool:
    return bool(section.choice("fp16_type", ("bfloat16", "float16", "cbfloat16"), default) == "float16")


def _rule(name: str, optimizer: Section, context: Context) -> Options:
    options = dict(_RULES[name])
    for key, old in (("weight_decay", "weight_decay_rate"), ("nesterov", "use_nesterov")):
        if key in options and context.spelling(optimizer, key, old) == old:
            options[key] = optimizer.flag(old) if key == "nesterov" else optimizer.number(old)
    for key, stem in (("betas", "beta"), ("eps", "eps")):
        for position, old in enumerate((f"{stem}1", f"{stem}2") if is_list(options.get(key)) else ()):
            if context.spelling(optimizer, key, old) == old:
                options[key] = [
                    optimizer.number(old) if i == position else v for i, v in enumerate(options[key])
                ]
    options |= optimizer.like(options)
    if name in ("Adam", "AdamW"):
        options["eps_before_correction"] = True
        options["bias_correction"] = name == "Adam" or optimizer.flag("correct_bias", True)
    if name == "NAdam":
        context.warn(
            optimizer, None, "is torch's NAdam here, whose first ten steps or so are slightly longer."
        )
    if name == "Adafactor" and "beta1" in optimizer:
        options["beta1"] = optimizer.number("beta1")
    return options


def _clipping(precision: Section) -> Options:
    if precision.only_one("max_gradient_norm", "max_gradient_value") == "max_gradient_value":
        return {"max_grad_norm": None, "max_grad_value": precision.positive("max_gradient_value")}
    return {"max_grad_norm": precision.positive("max_gradient_norm", None)}


def _loss_scale(precision: Section, is_fp16: bool) -> Options:
    dynamic = {
        "style": "torch",
        "initial": precision.positive("initial_loss_scale", None),
        "window": precision.count("steps_per_increase", None, low=1) or 2000,
        "min": precision.positive("min_loss_scale", None),
        "max": precision.positive("max_loss_scale", None),
    }
    if str(precision.get("loss_scaling_factor")).strip().lower() == "dynamic":
        scale: Options | float = {key: value for key, value in dynamic.items() if value is not None}
    else:
        scale = precision.positive("loss_scaling_factor", None) or 1.0
    return {"loss_scale": scale} if is_fp16 and scale != 1 else {}


def _tag_entry(item: Section) -> Options:
    """A tag's glob need only fit the end of a name."""
    globs = ["*" + glob.lstrip("*") for glob in item.each("params", Section.text)]
    entry = {"match": globs, "require": "any", "tag": item.text("tag")}
    item.check_all_read()
    return entry


def _scheduled(schedulers: list[Scheduler], tags: list[str]) -> tuple[Options, list[Options]]:
    """The options that the schedulers give to all parameters, and the entries that give them by tag."""
    overall: Options = {}
    entries: list[Options] = []
    decayed: list[Options] = []
    for scheduler in schedulers:
        options = {scheduler.key: scheduler.peak, scheduler.schedule_key: scheduler.schedule}
        if not scheduler.tags:
            if sum(other.key == scheduler.key for other in schedulers) > 1:
                scheduler.section.fail(
                    None, f"drives every group's {scheduler.key}, as does another. Give tags."
                )
            overall |= options
            continue
        selectors = [_tag_selector(scheduler, tag, tags) for tag in scheduler.tags]
        selector = selectors[0] if len(selectors) == 1 else {"any": selectors}
        if scheduler.key == "lr":
            entries.append(selector | options | {"exclusive": True})
            continue
        entries.append(selector | options)
        if decayed:
            entries.append(
                {"any": selectors, "not": {"not": decayed}, "error": "two schedulers drive its decay"}
            )
        decayed = decayed + selectors
    return overall, entries


def _tag_selector(scheduler: Scheduler, tag: str | None, tags: list[str]) -> Options:
    if tag is None:
        return {"not": {"tagged": tags}} if tags else {"match": "*"}
    if tag not in tags:
        hint = suggestion(tag, tags) if tags else "Give it in the optimizer's 'params'."
        scheduler.section.fail("param_group_tags", f"has the unknown tag '{tag}'. {hint}")
    return {"tagged": tag}
