"""The Cerebras Model Zoo's muP: groups of parameters, each with a factor on the rate."""

import itertools
from collections.abc import Mapping

from schuss.dialects._section import Options, Section

_GROUPS: dict[str, dict[str, list[str]]] = {
    "gpt": {
        "embedding": ["*embedding*weight"],
        "decoder_kernel": [
            "*decoder*dense*weight",
            "*decoder*linear*weight",
            "*decoder*linear*expert_weights",
        ],
        "decoder_attention": ["*decoder*attn*dense*weight"],
        "decoder_input_ffn": ["*decoder*ffn.ffn.[!1]*weight", "*decoder*ffn.ffn.[!1]*expert_weights"],
        "decoder_output_ffn": ["*decoder*ffn.ffn.[1]*weight", "*decoder*ffn.ffn.[1]*expert_weights"],
    },
    "bert": {
        "embedding": ["*embedding*weight"],
        "encoder_attention": ["*transformer_encoder*attn*dense*weight"],
        "encoder_input_ffn": ["*transformer_encoder*ffn.ffn.[!1]*weight"],
        "encoder_output_ffn": ["*transformer_encoder*ffn.ffn.[1]*weight"],
        "pooler": ["*pooler*weight"],
    },
    "t5": {
        "embedding": ["*embedding*weight"],
        **{
            f"{side}_{part}": [f"*{side}*{stem}*weight" for stem in stems]
            for side in ("decoder", "encoder")
            for part, stems in {
                "qkv_projection": [f"attn.proj_{letter}*dense" for letter in "qkv"],
                "output_projection": ["attn.proj_output*dense"],
                "input_ffn": ["ffn.ffn.[!1]"],
                "output_ffn": ["ffn.ffn.[1]"],
            }.items()
        },
        "lm_head": ["*lm_head*weight"],
    },
}
_GROUPS_OF_WIDTH = {
    "gpt": {
        "hidden_size": ("decoder_attention", "decoder_input_ffn"),
        "filter_size": ("decoder_output_ffn",),
    },
    "bert": {
        "hidden_size": ("encoder_attention", "encoder_input_ffn", "pooler"),
        "filter_size": ("encoder_output_ffn",),
    },
}
_T5_WIDTHS = {"d_model": 512, "d_kv": 64, "d_ff": 2048}
_MAX_GROUPS = 100  # Each pair of them needs an entry.


def mup_entries(optimizer: Section, model: Section) -> list[Options]:
    """A group's own scale, over it the factor that a base width implies, and over both a stated one."""
    stated = optimizer.section("adjust_learning_rate")
    family = _family(model, stated)
    groups, factors = _groups(model, family)
    implied = _t5_factors(model) if family == "t5" else _factors(model, family)
    for key in model.unread():
        if key.startswith("mup_base_") and key in model:
            model.fail(key, f"is no width of a {family} model. Give its groups as entries with lr_mult.")
    for group in sorted(implied.keys() - groups.keys()):
        model.fail("lr_adjustment_groups", f"lacks '{group}', which the model's base widths scale. Add it.")
    factors |= implied | {group: stated.number(group) for group in groups if group in stated}
    stated.check_all_read()

    globs: dict[float, list[str]] = {}
    for group, factor in factors.items():
        if factor != 1:
            globs.setdefault(factor, []).extend(groups[group])
    entries = [{"match": match, "require": "any", "lr_mult": factor} for factor, match in globs.items()]
    overlap = {"require": "none", "error": "two muP factors apply to it"}
    return entries + [
        {"match": first, "any": [{"match": second}], **overlap}
        for first, second in itertools.combinations(globs.values(), 2)
    ]


def _family(model: Section, stated: Section) -> str:
    """Files of version 1 do not name their model."""
    if name := model.text("name", "").lower():
        return "t5" if "t5" in name or name == "transformer" else "bert" if "bert" in name else "gpt"
    if any(str(key).removeprefix("mup_base_") in _T5_WIDTHS for key in model.data):
        return "t5"
    only_berts = {"disable_nsp", "mlm_loss_weight", *_GROUPS["bert"]} - {"embedding"}
    return "bert" if only_berts & {*model.data, *stated.data} else "gpt"


def _groups(model: Section, family: str) -> tuple[dict[str, list[str]], dict[str, float]]:
    """The globs of each group, and the scales that some state. The config's groups replace the family's."""
    if "lr_adjustment_groups" not in model:
        return _GROUPS[family], {}
    listed = model.section("lr_adjustment_groups")
    if len(listed.data) > _MAX_GROUPS:
        listed.fail(None, f"has more than {_MAX_GROUPS} groups. Merge some.")
    globs, scales = {}, {}
    for name in listed.data:
        if not isinstance(listed.get(name), Mapping):
            globs[name] = listed.each(name, Section.text)
            continue
        group = listed.section(name)
        globs[name] = group.each("param_filter_patterns", Section.text)
        scales[name] = group.number("scale", 1.0)
        group.check_all_read()
    return globs, scales


def _factors(model: Section, family: str) -> dict[str, float]:
    return {
        group: model.positive(f"mup_base_{width}") / model.positive(width)
        for width, groups in _GROUPS_OF_WIDTH[family].items()
        for group in groups
        if f"mup_base_{width}" in model
    }


def _t5_factors(model: Section) -> dict[str, float]:
    d_model, d_kv, d_ff = (
        model.positive(f"mup_base_{width}") / model.positive(width, default)
        if f"mup_base_{width}" in model
        else None
        for width, default in _T5_WIDTHS.items()
    )
    if model.flag("use_transformer_initialization"):
        return {}
    shared, by_part = {}, {"output_ffn": d_ff} if d_ff else {}
    if d_model:
        shared = dict.fromkeys(("embedding", "lm_head"), d_model**0.5)
        # Attention counts as hidden weights only if the size of a head grows too.
        qkv, output = (d_model, d_kv) if d_kv else (d_model**0.5, d_model**0.5)
        by_part |= {"input_ffn": d_model, "qkv_projection": qkv, "output_projection": output}
    return shared | {f"{side}_{part}": by_part[part] for side in ("decoder", "encoder") for part in by_part}
