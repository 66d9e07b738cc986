"""Tells the dialects apart by their content."""

from collections.abc import Mapping
from typing import Any

from schuss.dialects._olmo_core import OPTIMIZERS
from schuss.dialects._section import is_list

_TRAINERS = ("lr_scheduler_type", "per_device_train_batch_size", "num_train_epochs", "optim")
_NEOX = ("train_iters", "lr_decay_iters", "lr_decay_style", "pipe_parallel_size")
# The keys that give a dialect away. The first dialect with one of them wins.
_SIGNS = (
    ("olmo-core", ("train_module.optim",)),
    ("cerebras", ("trainer.init", "trainer.trainer.init", "optimizer.optimizer_type")),
    ("protenix", ("adam.beta1", "adam.use_adamw", "af3_lr_scheduler")),
    # Before those whose defaults would make a whole config of one stray key.
    ("schuss", ("rule", "lr", "schedule", "groups")),
    ("gpt-neox", (*_NEOX, *(key.replace("_", "-") for key in _NEOX))),
    ("deepspeed", ("optimizer.type", "scheduler.type", "zero_optimization", "gradient_clipping")),
    ("torchtitan", ("training.steps", "training.max_norm", "lr_scheduler.warmup_steps", "model.flavor")),
    ("olmo", ("optimizer.name", "optimizer.learning_rate", "scheduler.t_warmup")),
    ("axolotl", ("base_model", "num_epochs", "sequence_len")),
    ("llama-factory", ("finetuning_type", "cutoff_len", "use_galore", "use_muon", "loraplus_lr_ratio")),
    ("transformers", (*_TRAINERS, "model_name_or_path", "output_dir")),
    # Other programs have these too.
    ("deepspeed", ("train_batch_size", "train_micro_batch_size_per_gpu")),
    ("olmo", ("global_train_batch_size", "max_duration")),
)
# The same for a command line, by how a flag starts. Any other is Megatron's.
_FLAG_SIGNS = (
    ("protenix", ("--adam.", "--af3_lr_scheduler.")),
    ("llama-factory", ("--finetuning_type", "--cutoff_len")),
    ("transformers", ("--learning_rate", "--lr_scheduler_type", "--per_device_train_batch_size")),
    ("protenix", ("--max_steps",)),
)


def unwrap_export(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Weights & Biases exports each top-level entry as {"value": ...}, beside some of its own."""
    keys = [key for key in config if key != "wandb_version"]
    # One value at a time, as OmegaConf resolves each that is looked at.
    if keys and all(isinstance(config[key], Mapping) and "value" in config[key] for key in keys):
        return {key: config[key]["value"] for key in keys if key != "_wandb"}
    return config


def recognise(config: Mapping[str, Any], is_flags: bool) -> str:
    if is_flags:
        return next(
            (name for name, signs in _FLAG_SIGNS if any(f.startswith(signs) for f in config)), "megatron"
        )
    if _names_a_class(config) or str(config.get("type")).strip().lower() in OPTIMIZERS:
        return "olmo-core"
    if isinstance(config.get("optim"), Mapping):
        return "olmo-core"
    fitting = (name for name, signs in _SIGNS if any(_has(config, s.split(".")) for s in signs))
    dialect = next(fitting, "schuss")
    if dialect in ("schuss", "transformers", "llama-factory") and "optimizer" in config:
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
