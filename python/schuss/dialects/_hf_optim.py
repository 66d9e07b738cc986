"""The rules that `optim` and `optim_args` of transformers' TrainingArguments stand for."""

import re
from collections.abc import Mapping

from schuss.dialects._context import Context
from schuss.dialects._matrices import FIXED_RATE, galore, split
from schuss.dialects._section import Options, Section

DEFAULT_OPTIMS = ("adamw_torch", "adamw_torch_fused")

# Each name's rule. The rest of a name says how state is stored, and when the update runs.
_RULES = {
    name: rule
    for rule, names in {
        "adamw": (
            *(*DEFAULT_OPTIMS, "adamw_torch_xla", "adamw_torch_npu_fused", "adamw_anyprecision"),
            *("adamw_torch_8bit", "adamw_torch_4bit", "adamw_8bit", "adamw_bnb_8bit"),
            *("adamw_apex_fused", "paged_adamw_32bit", "paged_adamw_8bit"),
        ),
        "lion": ("lion_32bit", "lion_8bit", "paged_lion_32bit", "paged_lion_8bit"),
        "ademamix": ("ademamix", "ademamix_8bit", "paged_ademamix_32bit", "paged_ademamix_8bit"),
        "rmsprop": ("rmsprop", "rmsprop_bnb", "rmsprop_bnb_32bit", "rmsprop_bnb_8bit"),
        "sgd": ("sgd",),
        "adagrad": ("adagrad",),
        "adafactor": ("adafactor",),
        "stableadamw": ("stable_adamw",),
        "adamwschedulefree": ("schedule_free_adamw",),
        "radamschedulefree": ("schedule_free_radam",),
        "sgdschedulefree": ("schedule_free_sgd",),
        "galore_adamw": ("galore_adamw", "galore_adamw_layerwise"),
        "galore_adamw8bit": ("galore_adamw_8bit", "galore_adamw_8bit_layerwise"),
        "galore_adafactor": ("galore_adafactor", "galore_adafactor_layerwise"),
    }.items()
    for name in names
}

# The `optim_args` that Trainer passes on and that are options of the same name. The values give the types.
_AVERAGING: Options = {"weight_lr_power": 2.0, "r": 0.0}
_PLAIN_ARGS: dict[str, Options] = {
    "sgd": {"momentum": 0.0, "dampening": 0.0, "nesterov": False},
    "adagrad": {"lr_decay": 0.0, "eps": 0.0},
    "rmsprop": {"momentum": 0.0, "alpha": 0.0, "eps": 0.0, "centered": False},
    "ademamix": {"alpha": 0.0, "eps": 0.0, "t_alpha": 0, "t_beta3": 0},
    "stableadamw": {"decouple_lr": False, "max_lr": 0.0},
    **{f"{name}schedulefree": _AVERAGING for name in ("adamw", "radam", "sgd")},
}
_TAKE_ADAMS_ARGUMENTS = ("adamw", "ademamix", "stableadamw", "adamwschedulefree", "radamschedulefree")
_ADAM_ARGUMENTS = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}


def optim_name(arguments: Section, key: str = "optim") -> str:
    name: str = arguments.text(key, DEFAULT_OPTIMS[0]).strip().lower()
    if name not in _RULES:
        arguments.fail(key, f"is {name}, which schuss does not have. Choose from: {', '.join(_RULES)}.")
    return name


def adam_arguments(arguments: Section) -> Options:
    beta1, beta2, eps = (arguments.number(*item) for item in _ADAM_ARGUMENTS.items())
    return {"betas": [beta1, beta2], "eps": eps}


def optim_options(
    arguments: Section, context: Context, key: str = "optim", projected: Options | None = None
) -> Options:
    """The part of a recipe that the arguments' choice of optimizer decides.

    It has `weight_decay` or `max_grad_norm` only where Trainer does not use the argument of that name. Such a
    decay spares no parameter. `projected` is the selector of GaLore's layers, for a caller with a model.
    """
    name = optim_name(arguments, key)
    rule, extra = _RULES[name], _optim_args(arguments)
    adam = adam_arguments(arguments)
    beta1, beta2 = adam["betas"]
    options: Options = {"rule": rule}
    if rule in _TAKE_ADAMS_ARGUMENTS:
        options |= adam
    options |= extra.like(_PLAIN_ARGS.get(rule, {}))

    if rule == "lion":
        options["betas"] = [beta1, beta2]
    elif rule == "ademamix":
        betas = {"beta1": beta1, "beta2": beta2, "beta3": 0.9999}
        options["betas"] = [extra.number(*item) for item in betas.items()]
    elif rule == "adafactor":
        options |= FIXED_RATE
    elif rule == "stableadamw":
        extra.pass_over("kahan_sum")  # Master weights do its work.
        if options.get("decouple_lr") and "max_lr" not in options:
            options["max_lr"] = context.lr(arguments.number("learning_rate", 5e-5))

    if rule.startswith("galore"):
        options |= _galore(rule, arguments, extra, context)
        entries = split(options, projected or _projected(arguments), context)
        options["groups"] = [entry | {"require": "any"} for entry in entries]
    else:
        options |= _storage(name, extra, context)
        if "optim_target_modules" in arguments:
            context.warn(arguments, "optim_target_modules", f"has no effect on {name}.")
    if name.endswith("layerwise"):  # Each gradient is used and gone before Trainer would clip.
        options |= {"in_backward": True, "max_grad_norm": None}
    if name.startswith("paged"):
        why = "but the state is not paged: it stays with its parameter. 'offload: true' moves it to the host."
        context.warn(arguments, key, f"is {name}, {why}")
    if name.endswith("4bit"):
        context.warn(arguments, key, f"is {name}, but the state has 8 bits, so it takes twice the memory.")
    context.warn_of_unread(extra)
    return options


def _optim_args(arguments: Section) -> Section:
    """Trainer takes text such as "rank=64, scale=0.1". axolotl also takes a dictionary."""
    if isinstance(arguments.get("optim_args"), Mapping):
        return arguments.section("optim_args")
    pairs = [item.split("=") for item in "".join(arguments.text("optim_args", "").split()).split(",") if item]
    if any(len(pair) != 2 for pair in pairs):
        arguments.fail("optim_args", "must be pairs with commas between them, such as 'rank=64, scale=0.1'.")
    return Section(dict(pairs), (*arguments.keys, "optim_args"))


def _storage(name: str, extra: Section, context: Context) -> Options:
    if name == "adamw_anyprecision":
        extra.pass_over("use_kahan_summation", "compensation_buffer_dtype")  # Master weights do their work.
        keys, types = ("momentum_dtype", "variance_dtype"), ("float32", "bfloat16", "float16")
        stored = {extra.choice(key, types, "float32") for key in keys}
        if stored not in ({"float32"}, {"bfloat16"}):
            context.warn(extra, None, "gets float32 for both moments, since they are not both bfloat16.")
        return {"state_dtype": "bf16"} if stored == {"bfloat16"} else {}
    if not name.endswith(("8bit", "4bit")):
        return {}
    if not name.startswith("adamw_torch"):  # Trainer has bitsandbytes keep the embeddings' state in 32 bits.
        return {"state_dtype": "int8", "groups": [{"role": "embedding", "state_dtype": "fp32"}]}
    if extra.count("block_size", 256) != 256:
        context.warn(extra, "block_size", "has no effect. A block has 256 elements.")
    return {"state_dtype": "int8"} | ({"master": "stochastic"} if extra.flag("bf16_stochastic_round") else {})


def _galore(rule: str, arguments: Section, extra: Section, context: Context) -> Options:
    """Trainer passes GaLore's classes the rate alone, and they step the other parameters too."""
    for key, default in (_ADAM_ARGUMENTS | {"weight_decay": 0.0}).items():
        if arguments.number(key, default) != default:
            context.warn(arguments, key, "does not reach GaLore, as in Trainer. Give it in the recipe.")
    options: Options = {
        "rank": extra.count("rank", 128, low=1),
        **extra.like({"update_proj_gap": 0, "scale": 0.0}),
        "proj_type": extra.text("proj_type", "std"),
    }
    if rule == "galore_adafactor":
        return options | galore(rule, FIXED_RATE, context) | {"weight_decay": 0.0}
    is_8bit = rule == "galore_adamw8bit"
    adam = {"betas": [0.9, 0.999], "eps": 1e-8 if is_8bit else 1e-6}
    return options | galore(rule, adam, context) | {"weight_decay": 0.01 if is_8bit else 0.0}


def _projected(arguments: Section) -> Options:
    """A lone text is a regular expression for a Linear's whole name. A list may also have parts of names."""
    key = "optim_target_modules"
    targets = arguments.each(key, Section.text)
    is_lone = isinstance(arguments.get(key), str)
    if is_lone and targets[0].replace("_", "-") == "all-linear":
        return {"module": "Linear", "match": "*.weight"}
    globs = []
    for target in targets:
        if not re.fullmatch(r"(\w|\\\.|\.\*?)+", target):
            why = "Of regular expressions, only names with '.' and '.*' can be read without the model."
            arguments.fail(key, f"has {target!r}. {why} List the layers one by one.")
        glob = re.sub(r"\\\.|\.\*?", lambda found: {r"\.": ".", ".*": "*", ".": "?"}[found[0]], target)
        globs.append(f"{glob}.weight" if is_lone or set(target) & set("*\\") else f"*{target}*.weight")
    return {"module": "Linear", "match": globs}
