"""LLaMA-Factory's configs: Trainer's arguments, and switches for optimizers of its own."""

import glob
from collections.abc import Mapping
from typing import Any

from schuss.dialects import _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._hf_optim import DEFAULT_OPTIMS, adam_arguments, optim_options
from schuss.dialects._matrices import FIXED_RATE, galore, split
from schuss.dialects._section import Options, Section
from schuss.dialects._transformers import (
    UNDECAYED,
    completed,
    lora_plus,
    muon_by_names,
    with_decay,
    with_entries,
)
from schuss.dialects._transformers_schedules import read_run, trainers_schedule

_ABSENT = {"use_apollo": "APOLLO", "use_badam": "BAdam", "use_adam_mini": "Adam-mini"}
_OTHER_TRAINERS = {
    **dict.fromkeys(("optim_config", "dist_config", "train_dataset"), "v1"),
    **dict.fromkeys(("use_mca", "use_megatron_bridge", "tensor_model_parallel_size"), "Megatron"),
}
_GALORE_OF_OPTIM = {
    **dict.fromkeys(DEFAULT_OPTIMS, "galore_adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "galore_adamw8bit"),
    "adafactor": "galore_adafactor",
}
# Its own optimizers spare less than Trainer does: an RMS norm decays.
_UNDECAYED: Options = {"any": [{"module": "LayerNorm"}, {"match": "*bias*"}]}


def translate(document: Mapping[str, Any], context: Context) -> Options:
    arguments = Section(document)
    for key, trainer in _OTHER_TRAINERS.items():
        if arguments.get(key):
            arguments.fail(
                key, f"belongs to LLaMA-Factory's {trainer} trainer, which is not read. Write a recipe."
            )
    for key, what in _ABSENT.items():
        arguments.refuse_if(key, arguments.flag(key), what)
    rule, run = _rule(arguments, context), read_run(arguments, context)
    phases = {}
    if str(arguments.get("lr_scheduler_type")).strip().lower() == "warmup_stable_decay":
        rest = max(run.total - run.warmup, 0)
        phases = {"num_stable_steps": rest // 3, "num_decay_steps": rest - rest // 3}
    schedule = trainers_schedule(arguments, rule, run, context, phases=phases)
    recipe = completed(rule, arguments, run, schedule, context)
    context.warn_of_unknown(arguments, _harmless_keys.TRANSFORMERS + _harmless_keys.LLAMA_FACTORY)
    return recipe


def _rule(arguments: Section, context: Context) -> Options:
    """The first switch wins. Any later one stays unread, and so gets a warning."""
    if arguments.data.get("use_muon") is False:
        arguments.pass_over("use_muon")
    if arguments.flag("use_galore"):
        return _galore(arguments, context)
    arguments.pass_over(*(key for key in arguments.unread() if key.startswith("galore_")))
    arguments.pass_over("loraplus_lr_embedding")  # Saved arguments have it even without LoRA+.
    if "loraplus_lr_ratio" in arguments:
        rule = with_decay(optim_options(arguments, context), arguments, _UNDECAYED)
        return with_entries(rule, lora_plus(arguments, "*lora_embedding_B*"))
    if arguments.flag("use_muon"):
        return muon_by_names(arguments, adam_arguments(arguments), ["*embed*", "*lm_head*"], context)
    return with_decay(optim_options(arguments, context), arguments, UNDECAYED)


def _galore(arguments: Section, context: Context) -> Options:
    name = _GALORE_OF_OPTIM[arguments.choice("optim", _GALORE_OF_OPTIM, DEFAULT_OPTIMS[0])]
    rule = galore(name, FIXED_RATE if name == "galore_adafactor" else adam_arguments(arguments), context) | {
        "rank": arguments.count("galore_rank", 16, low=1),
        "update_proj_gap": arguments.count("galore_update_interval", 200, low=1),
        "scale": arguments.number("galore_scale", 2.0),
        "proj_type": arguments.text("galore_proj_type", "std"),
    }
    if arguments.flag("galore_layerwise"):  # Each gradient is used and gone before Trainer would clip.
        rule |= {"in_backward": True, "max_grad_norm": None}
    listed = arguments.each("galore_target", Section.text, ["all"])
    targets = [part.strip() for item in listed for part in item.split(",")]
    projected: Options = {"module": "Linear", "ndim": 2, "not": {"match": "*lm_head*"}}
    if targets != ["all"]:
        projected = {"module": "Linear", "match": [f"*{glob.escape(part)}*.weight" for part in targets]}
    return with_decay(with_entries(rule, split(rule, projected, context)), arguments, _UNDECAYED)
