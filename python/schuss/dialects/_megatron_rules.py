"""Megatron-DeepSpeed's --optimizer, and the flags of each choice."""

from schuss.dialects._context import Context
from schuss.dialects._matrices import FIXED_RATE, galore, moonlight_muon, split
from schuss.dialects._section import Options, Section

# The rule of each --optimizer that takes the --adam-* flags.
_LIKE_ADAM: dict[str, Options] = {
    "adam": {"rule": "adam"},
    "adamw": {"rule": "adamw"},
    "apex.adam": {"rule": "adamw"},
    "adam8bit": {"rule": "adamw", "state_dtype": "int8"},
    "adamwschedulefree": {"rule": "adamwschedulefree"},
    "ds.fusedlamb": {"rule": "ds.fusedlamb"},
    "ipex.lamb": {"rule": "ipex.lamb"},
    "ipex.fusedlamb": {"rule": "ipex.lamb"},
}
_LIKE_SGD = {"sgd": "sgd", "apex.sgd": "sgd", "sgdschedulefree": "sgdschedulefree"}
# Megatron's parser spells some of these without underscores.
_GALORE = {
    spelling: name
    for name in ("galore_adamw", "galore_adamw8bit", "galore_adamw8bit_per_layer", "galore_adafactor")
    for spelling in (name, name.replace("_", ""))
}
_SHAMPOO = ("shampoo", "dshampooadamw")
_ABSENT = ("adopt", "muonclip", "ds.onebitlamb")
_NAMES = (*_LIKE_ADAM, *_LIKE_SGD, "sophiag", "adafactor", "muon", *_SHAMPOO, *_GALORE)

_ADAM_FLAGS = ("--adam-beta1", "--adam-beta2", "--adam-eps")
_SHAMPOO_FLAGS = (
    "--dshampooadamw-eps",
    "--dshampooadamw-max-preconditioner-dim",
    "--dshampooadamw-precondition-freq",
    "--dshampooadamw-use-decoupled-weight-decay",
)
RULE_FLAGS = (
    *(*_ADAM_FLAGS, *_SHAMPOO_FLAGS, "--sgd-momentum"),
    *("--sophiag-beta1", "--sophiag-beta2", "--sophiag-rho"),
    *("--muon-momentum", "--muon-nesterov", "--muon-ns-steps"),
    *("--muonadamw-beta1", "--muonadamw-beta2", "--muonadamw-eps"),
    *("--beta1", "--update_proj_gap", "--update-proj-gap", "--galore_scale", "--galore-scale"),
    *("--proj_type", "--proj-type"),
)
# NVIDIA's Megatron-LM has these, and Megatron-DeepSpeed does not.
_ONLY_IN_MEGATRON_LM = (
    *("--use-mcore-models", "--attention-backend", "--ckpt-format", "--context-parallel-size"),
    *("--expert-model-parallel-size", "--group-query-attention", "--position-embedding-type"),
    *("--overlap-grad-reduce", "--overlap-param-gather", "--log-throughput", "--mock-data"),
)

_NO_DECAY = {"any": [{"match": "*.bias"}, {"ndim": 1}], "wd_mult": 0.0, "tag": "no_decay"}


def rule_and_groups(flags: Section, context: Context) -> Options:
    name = flags.choice("--optimizer", _NAMES, "adam", lacking=_ABSENT)
    flags.pass_over("--cpu_torch_adam", "--schedulefree-for-each")
    nvidias = next((flag for flag in _ONLY_IN_MEGATRON_LM if flag in flags.data), None)
    if nvidias and name == "muon":
        flags.fail("--optimizer", f"is the muon of Megatron-LM, as {nvidias} shows, which is not read.")
    if (flags.flag("--ds_fused_adam") or flags.flag("--cpu-optimizer") or nvidias) and name == "adam":
        name = "adamw"
    if name == "muon":
        rule = _muon(flags, context)
        # It decays every parameter, and takes a long side for a vocabulary.
        return rule | {"groups": split(rule, {"ndim": 2, "max_side": 10_000}, context)}
    if name in _SHAMPOO:
        rule = _shampoo(name, flags, context)
        return rule | {"groups": [*split(rule, None, context), _NO_DECAY]}
    rule = _galore(_GALORE[name], flags, context) if name in _GALORE else _pointwise(name, flags, context)
    return rule | {"groups": [_NO_DECAY]}


def _pointwise(name: str, flags: Section, context: Context) -> Options:
    if name in _LIKE_SGD:
        return {"rule": _LIKE_SGD[name], "momentum": flags.number("--sgd-momentum", 0.9)}
    if name == "sophiag":
        betas = [flags.number("--sophiag-beta1", 0.9), flags.number("--sophiag-beta2", 0.95)]
        return {"rule": name, "betas": betas, "rho": flags.number("--sophiag-rho", 0.01)}
    if name == "adafactor":
        return {"rule": name, **_adafactor(flags)}
    if name == "adam8bit":
        _warn_of_dropped(name, _ADAM_FLAGS, flags, context)
    return _LIKE_ADAM[name] | _adam(flags)


def _adafactor(flags: Section) -> Options:
    beta1 = flags.number("--beta1", 0.0)
    return FIXED_RATE | ({"beta1": beta1} if beta1 else {})


def _adam(flags: Section, stem: str = "--adam", eps: float = 1e-8) -> Options:
    betas = [flags.number(f"{stem}-beta1", 0.9), flags.number(f"{stem}-beta2", 0.999)]
    return {"betas": betas, "eps": flags.number(f"{stem}-eps", eps)}


def _warn_of_dropped(name: str, dropped: tuple[str, ...], flags: Section, context: Context) -> None:
    if given := ", ".join(flag for flag in dropped if flag in flags):
        context.warn(flags, "--optimizer", f"is {name}, for which Megatron drops {given}. Here they apply.")


def _true_by_default(flag: str, flags: Section, context: Context) -> bool:
    is_on: bool = flags.flag(flag, True)
    if not is_on:
        context.warn(flags, flag, "is false here, while Megatron takes any word for true.")
    return is_on


def _muon(flags: Section, context: Context) -> Options:
    return moonlight_muon(_adam(flags, "--muonadamw", 1e-12), context) | {
        "momentum": flags.number("--muon-momentum", 0.95),
        "nesterov": _true_by_default("--muon-nesterov", flags, context),
        "ns_steps": flags.count("--muon-ns-steps", 6),
    }


def _shampoo(name: str, flags: Section, context: Context) -> Options:
    """The flags' defaults are the values that the older `shampoo` fixes, but for its decay."""
    eps, block, period, decoupled = _SHAMPOO_FLAGS
    adam = _adam(flags)
    options = {
        "rule": "shampoo",
        "betas": adam["betas"],
        "epsilon": flags.positive(eps, 1e-12),
        "max_preconditioner_dim": flags.count(block, 8192, low=1),
        "precondition_frequency": flags.count(period, 100, low=1),
        "use_decoupled_weight_decay": _true_by_default(decoupled, flags, context),
        "grafting_config": {"beta2": adam["betas"][1], "epsilon": adam["eps"]},
    }
    if name == "shampoo":
        _warn_of_dropped(name, (*_ADAM_FLAGS, *_SHAMPOO_FLAGS, "--weight-decay"), flags, context)
        options["weight_decay"] = 1e-5
    return options


def _galore(name: str, flags: Section, context: Context) -> Options:
    """The flags are those of GaLore's own script, which spells them with underscores."""
    options: Options = {}
    for option, flag, read in (
        ("rank", "--rank", flags.count),
        ("update_proj_gap", "--update_proj_gap", flags.count),
        ("scale", "--galore_scale", flags.number),
        ("proj_type", "--proj_type", flags.text),
    ):
        if stated := flags.only_one(*dict.fromkeys((flag, flag.replace("_", "-")))):
            options[option] = read(stated)
    if "rank" not in options and all(context.keywords.get(key) is None for key in ("rank", "groups", "rule")):
        flags.fail(
            "--optimizer",
            f"is {name}, which needs a rank to project to. Add --rank 128 or another rank, or pass the "
            "keyword rank=128; on the command line, --set rank=128.",
        )
    if name == "galore_adafactor":
        return galore(name, _adafactor(flags), context) | options
    _warn_of_dropped(name, _ADAM_FLAGS, flags, context)
    return galore(name, _adam(flags, eps=1e-6 if name == "galore_adamw" else 1e-8), context) | options
