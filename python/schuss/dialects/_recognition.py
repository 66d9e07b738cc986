"""Tells the dialects apart by their content."""

from collections.abc import Mapping
from typing import Any

from schuss.dialects._olmo_core import OPTIMIZERS
from schuss.dialects._section import is_list

# The keys that give a dialect away. The first dialect with one of them wins.
_SIGNS = {
    "olmo-core": ("train_module.optim", "optim"),
    "cerebras": ("trainer.init", "trainer.trainer.init", "optimizer.optimizer_type"),
    "protenix": ("adam.beta1", "adam.use_adamw", "af3_lr_scheduler"),
    # Before those whose defaults would make a whole config of one stray key.
    "schuss": ("rule", "lr", "schedule", "groups"),
    "deepspeed": (
        *("optimizer.type", "scheduler.type", "zero_optimization", "gradient_clipping"),
        *("train_batch_size", "train_micro_batch_size_per_gpu"),
    ),
    "olmo": (
        *("optimizer.name", "optimizer.learning_rate", "scheduler.t_warmup"),
        *("global_train_batch_size", "max_duration"),
    ),
}
_PROTENIX_FLAGS = ("--max_steps", "--adam.", "--af3_lr_scheduler.")


def unwrap_export(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Weights & Biases exports each top-level entry as {"value": ...}, beside some of its own."""
    keys = [key for key in config if key != "wandb_version"]
    # One value at a time, as OmegaConf resolves each that is looked at.
    if keys and all(isinstance(config[key], Mapping) and "value" in config[key] for key in keys):
        return {key: config[key]["value"] for key in keys if key != "_wandb"}
    return config


def recognise(config: Mapping[str, Any], is_flags: bool) -> str:
    if is_flags:
        return "protenix" if any(flag.startswith(_PROTENIX_FLAGS) for flag in config) else "megatron"
    if _names_a_class(config) or str(config.get("type")).strip().lower() in OPTIMIZERS:
        return "olmo-core"
    fitting = (name for name, signs in _SIGNS.items() if any(_has(config, s.split(".")) for s in signs))
    dialect = next(fitting, "schuss")
    if dialect == "schuss" and "optimizer" in config:
        raise ValueError(
            "It has an 'optimizer', but in no dialect that can be recognised. Name the dialect, or write a "
            "recipe, which has 'rule' and its options at the top level."
        )
    return dialect


def _has(value: Any, keys: list[str]) -> bool:
    if keys and is_list(value):
        return any(_has(item, keys) for item in value)
    return not keys or (isinstance(value, Mapping) and keys[0] in value and _has(value[keys[0]], keys[1:]))


def _names_a_class(value: Any) -> bool:
    return isinstance(value, dict) and ("_CLASS_" in value or any(map(_names_a_class, value.values())))
