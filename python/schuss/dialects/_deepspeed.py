"""DeepSpeed's ds_config."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from schuss._recipe import rule_defaults
from schuss.dialects import _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._deepspeed_schedules import rate_and_schedule
from schuss.dialects._documents import read_document
from schuss.dialects._matrices import split
from schuss.dialects._section import Keys, Options, Section, config_error
from schuss.dialects._torch_rules import TORCH_RULES, torch_rule

_ADAM = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
_ADAMW = {"rule": "adamw", **_ADAM, "bias_correction": True, "amsgrad": False}
_RULES: dict[str, Options] = {
    "Adam": _ADAMW,
    "AdamW": _ADAMW,
    "Lamb": {
        "rule": "ds.fusedlamb",
        **_ADAM,
        "bias_correction": True,
        "eps_inside_sqrt": False,
        "min_coeff": 0.01,
        "max_coeff": 10.0,
    },
    "Lion": {"rule": "lion", "lr": 1e-3, "betas": [0.9, 0.999], "weight_decay": 0.0},
    "SGD": {
        "rule": "sgd",
        "lr": 1e-3,
        "momentum": 0.0,
        "dampening": 0.0,
        "weight_decay": 0.0,
        "nesterov": False,
    },
    **{name: torch_rule(name) | {"lr": rule_defaults(name)["lr"]} for name in TORCH_RULES},
}
_ABSENT = (
    *("OneBitAdam", "ZeroOneAdam", "OneBitLamb", "MuAdam", "MuAdamW", "MuSGD"),
    *("Adafactor", "LBFGS", "SparseAdam"),
)
# Muon leaves names with "embed" or "lm_head" to Adam, in any letter case.
_NOT_HIDDEN = ["*[Ee][Mm][Bb][Ee][Dd]*", "*[Ll][Mm]_[Hh][Ee][Aa][Dd]*"]

# The keyword that fills each "auto", as the Hugging Face Trainer does from its arguments.
_AUTO = {
    ("optimizer", "params", "lr"): "lr",
    ("optimizer", "params", "betas"): "betas",
    ("optimizer", "params", "eps"): "eps",
    ("optimizer", "params", "weight_decay"): "weight_decay",
    ("scheduler", "params", "warmup_max_lr"): "lr",
    ("scheduler", "params", "warmup_num_steps"): "warmup_steps",
    ("scheduler", "params", "total_num_steps"): "total_steps",
    ("gradient_clipping",): "max_grad_norm",
}


def translate(document: Mapping[str, Any], context: Context) -> Options:
    config = _filled(document, context)
    if "optimizer" in config:
        recipe = _rule(config.section("optimizer"), context)
    elif "rule" in context.keywords:
        recipe = {"rule": context.keywords["rule"]}
        if (lr := context.lr(None)) is not None:
            recipe["lr"] = lr
    else:
        config.check_typos()
        why = "is missing. Pass the program's own optimizer as keywords: rule, lr, ..."
        config.fail("optimizer", why, missing_key="rule")
    if "scheduler" in config:
        scheduler = config.section("scheduler")
        if fallback := recipe.get("fallback"):
            fallback |= rate_and_schedule(scheduler, recipe | {"lr": fallback["lr"]}, context)
        recipe |= rate_and_schedule(scheduler, recipe, context)
    if fallback := recipe.get("fallback"):
        inherited = [
            key for key in ("lr", "schedule", "fixed_fields") if fallback.get(key) == recipe.get(key)
        ]
        recipe["fallback"] = {key: value for key, value in fallback.items() if key not in inherited}
    return recipe | _engine_options(config, context)


def engine_options(document: Mapping[str, Any], context: Context) -> Options:
    """All but the rule and the schedule, for a program that brings those itself."""
    return _engine_options(_filled({**document, "optimizer": None, "scheduler": None}, context), context)


def over_trainer(document: Mapping[str, Any], recipe: Options, auto: Options, context: Context) -> Options:
    """Trainer's recipe, with the config's optimizer and scheduler in the place of its own."""
    context.auto = {**auto, **context.keywords}
    config = _filled(document, context)
    if "optimizer" in config:
        return {"schedule": recipe["schedule"]} | translate(document, context)
    if "scheduler" in config:
        recipe = recipe | rate_and_schedule(config.section("scheduler"), recipe, context)
    return recipe | _engine_options(config, context)


@contextmanager
def named_config(holder: Section, key: str, context: Context) -> Iterator[Mapping[str, Any]]:
    """The config that another one holds or names. An error in the block says where it is."""
    place, document = f"'{key}'", holder.get(key)
    if not isinstance(document, Mapping):
        stated = Path(holder.text(key))
        path = next((path for path in (context.folder / stated, stated) if os.path.isfile(path)), None)
        if path is None:
            holder.fail(
                key, f"names {stated}, which is neither beside this config nor in the current folder."
            )
        place = str(path)
    try:
        if not isinstance(document, Mapping):
            document = read_document(Path(place))
        if not isinstance(document, Mapping):
            raise ValueError("It is no DeepSpeed config.")
        yield document
    except ValueError as error:
        raise config_error(f"in {place}: {error}", getattr(error, "missing_key", None)) from None


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _filled(document: Mapping[str, Any], context: Context) -> Section:
    """The config with each "auto" taken from the keywords."""
    still_open = {}
    for keys, keyword in _AUTO.items():
        value: Any = document
        for key in keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        if _is_auto(value) and keyword not in context.auto:
            still_open[".".join(keys)] = keyword
    if still_open:
        keywords = ", ".join(dict.fromkeys(still_open.values()))
        missing_key = "total_steps" if "total_steps" in still_open.values() else min(still_open.values())
        raise config_error(
            f'These are "auto": {", ".join(still_open)}. Pass the keywords {keywords}.', missing_key
        )

    def fill(keys: Keys, value: Any) -> Any:
        if not _is_auto(value):
            return value
        if keys == ("scheduler", "params", "warmup_min_lr"):
            return 0
        if keys == ("gradient_clipping",):
            return context.auto["max_grad_norm"] or 0
        return context.auto[_AUTO[keys]] if keys in _AUTO else value  # type: ignore[index]

    return Section(document, resolve=fill)


def _rule(optimizer: Section, context: Context) -> Options:
    name = optimizer.choice("type", (*_RULES, "Muon"), lacking=_ABSENT)
    params = optimizer.section("params")
    if "lr" in optimizer.data and "params" not in optimizer:  # As in MMEngine, whose defaults are others.
        optimizer.fail("lr", "is not under 'params', so this is not DeepSpeed's config. Write a recipe.")
    if "max_grad_norm" in params:
        params.fail("max_grad_norm", "is refused by DeepSpeed too. Use 'gradient_clipping' at the top level.")
    options = _muon(params, context) if name == "Muon" else _pointwise(name, params, context)
    optimizer.pass_over("legacy_fusion")
    context.warn_of_unread(optimizer)
    return options


def _pointwise(name: str, params: Section, context: Context) -> Options:
    options = dict(_RULES[name])
    if options["rule"] == "adamw":
        if not params.flag("adam_w_mode", True) and name == "Adam":
            options["rule"] = "adam"
        if params.flag("torch_adam") and options["rule"] == "adamw":
            options["weight_decay"] = 0.01
    options |= params.like(options)
    options["lr"] = context.lr(options["lr"])
    params.pass_over("set_grad_none", "foreach", "fused")
    params.check_all_read()
    return options


def _muon(params: Section, context: Context) -> Options:
    shared = context.lr(params.number("lr", None))
    for key in ("muon_lr", "adam_lr"):
        if key in params and "lr" not in params:
            context.warn_of_keywords(params, key, "is a rate of its own", "lr")
    adam = {"betas": [0.9, 0.95], "eps": 1e-10}
    options: Options = {
        "rule": "muon",
        "lr": params.number("muon_lr", 0.02 if shared is None else shared),
        "weight_decay": params.number("weight_decay", 0.0),
        "momentum": params.number("momentum", 0.95),
        # DeepSpeed goes by the stored shape, whatever layer it belongs to.
        "transposed": False,
        "flatten": False,
        "fallback": {
            "rule": "adamw" if params.flag("adam_w_mode", True) else "adam",
            "lr": params.number("adam_lr", 3e-4 if shared is None else shared),
            **context.like(adam | params.like(adam)),
        },
    }
    params.choice("ns_method", ("gram", "standard"), None)  # Two ways to compute one function.
    if params.flag("per_head_muon"):
        options["per_head_muon"] = True
    params.pass_over("torch_adam")
    context.warn_of_unread(params)
    entries = split(options, {"not": [{"ndim": [0, 1]}, {"match": _NOT_HIDDEN}]}, context)
    kernels = {"ndim": 4, "not": {"match": _NOT_HIDDEN}, "flatten": True}
    return options | {"groups": [*entries, kernels] if entries else []}


def _engine_options(config: Section, context: Context) -> Options:
    if "gradient_clipping" not in config.data and "max_grad_norm" not in context.keywords:
        context.warn(
            config, "gradient_clipping", "is absent, so it is 1.0. Older releases of DeepSpeed took 0."
        )
    options: Options = {"max_grad_norm": config.clipping("gradient_clipping", 1.0)}
    options |= _fp16(config.section("fp16"), context)
    options |= _bf16(config.section(context.spelling(config, "bf16", "bfloat16")), context)
    options |= _zero(config, context)
    autocast = config.section("torch_autocast")
    if autocast.flag("enabled") and "bf" not in autocast.text("dtype", "float16").lower():
        options["loss_scale"] = {"style": "torch"}
    config.refuse_if("amp", config.section("amp").flag("enabled"), "Apex's mixed precision")
    efficiency = config.section("data_efficiency")
    if efficiency.section("data_sampling").section("dynamic_batching").flag("enabled"):
        context.warn(
            efficiency, "data_sampling", "scales the rate with each batch's size, which is not read."
        )
    context.warn_of_unknown(autocast, "dtype lower_precision_safe_modules")
    context.warn_of_unknown(config, _harmless_keys.DEEPSPEED)
    return options


def _fp16(fp16: Section, context: Context) -> Options:
    if _is_auto(fp16.get("enabled")):
        enabled = context.fp16
        if enabled is None and "loss_scale" not in context.keywords:
            context.warn(
                fp16, "enabled", 'is "auto", and there is no model to ask. For float16, pass fp16=True.'
            )
    else:
        enabled = fp16.flag("enabled")
    if not enabled:
        context.warn_of_unknown(fp16, _harmless_keys.DEEPSPEED_UNUSED_FP16)
        return {}
    dynamic = {
        "style": "deepspeed",
        "initial": 2.0 ** fp16.number("initial_scale_power", 16, high=127),
        "window": fp16.count("loss_scale_window", 1000, low=1),
        "hysteresis": max(fp16.count("hysteresis", 2), 1),
        "consecutive_hysteresis": fp16.flag("consecutive_hysteresis"),
        "min": fp16.positive("min_loss_scale", 1.0),
    }
    options = {"loss_scale": fp16.number("loss_scale", 0) or dynamic}
    if fp16.flag("fp16_master_weights_and_grads"):
        options["master"] = "none"
    fp16.pass_over("auto_cast")
    context.warn_of_unread(fp16)
    return options


def _bf16(bf16: Section, context: Context) -> Options:
    enabled = not context.fp16 if _is_auto(bf16.get("enabled")) else bf16.flag("enabled")
    options: Options = {}
    if bf16.flag("bf16_master_weights_and_grads"):
        options["master"] = "none"
    if bf16.flag("bf16_optimizer_states"):
        options["state_dtype"] = "bf16"
    if "check_grad_overflow" in bf16:
        options["skip_nonfinite"] = bf16.flag("check_grad_overflow")
    bf16.pass_over("immediate_grad_update")
    context.warn_of_unread(bf16)
    return options if enabled else {}


def _zero(config: Section, context: Context) -> Options:
    if isinstance(config.get("zero_optimization"), bool):  # The first releases had only stage 1.
        return {"shard": True} if config.flag("zero_optimization") else {}
    zero = config.section("zero_optimization")
    stage = zero.number("stage", 0, high=3)
    offload = zero.section("offload_optimizer")
    device = offload.choice("device", ("none", "cpu", "nvme"), "cpu" if zero.flag("cpu_offload") else "none")
    zero.refuse_if("zenflow", "zenflow" in zero, "ZenFlow's delayed updates")
    context.warn_of_unknown(zero, _harmless_keys.DEEPSPEED_ZERO)
    context.warn_of_unknown(offload, _harmless_keys.DEEPSPEED_OFFLOAD)
    if not stage:
        return {}
    if device == "nvme":
        context.warn(offload, "device", "is nvme, but the state stays in the host's memory.")
    return {"shard": True} | ({} if device == "none" else {"offload": True})
