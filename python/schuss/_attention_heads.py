"""Finds the projections whose outputs are attention heads, for a recipe's `per_head_muon`.

A layer's name says which it may be, and its shape has to agree with the model's config. The output projection
has its heads along the inputs, and a fused QKV has no one layout, so both stay whole, as in DeepSpeed.
"""

from collections.abc import Sequence

from torch import nn

_QUERY = ("q_proj", "query", "wq")
_KEY_OR_VALUE = ("k_proj", "key", "wk", "v_proj", "value", "wv")
_FUSED = ("query_key_value", "wqkv")
_HEADS = ("num_attention_heads", "num_heads", "n_heads", "n_head", "attention_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "multi_query_group_num", "n_head_kv", "kv_n_heads")
# Linear attention whose heads the config does not describe. The layer has the same attributes itself.
_SELF_DESCRIBED = "KimiDeltaAttention"


def head_counts(models: Sequence[nn.Module]) -> dict[int, int]:
    """By the id of each such weight, its number of heads."""
    counts: dict[int, int] = {}
    for model in models:
        configs = (module.config for module in model.modules() if _describes_heads(module))
        config = _text_part(next(configs, None))
        for owner in model.modules():
            source = owner if type(owner).__name__ == _SELF_DESCRIBED else config
            for name, layer in owner.named_children():
                for weight in layer.parameters(recurse=False):
                    shape = getattr(weight, "ds_shape", weight.shape)
                    if len(shape) == 2 and (count := _count(name.lower(), shape[0], source)):
                        counts[id(weight)] = count
    return counts


def _text_part(config: object) -> object:
    return getattr(config, "text_config", None) or config


def _describes_heads(module: nn.Module) -> bool:
    return _first(_text_part(getattr(module, "config", None)), *_HEADS) > 0


def _first(config: object, *names: str) -> int:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)


def _count(layer: str, outputs: int, config: object) -> int:
    heads = _first(config, *_HEADS)
    if not heads or layer.startswith(_FUSED):
        return 0
    size = _first(config, "head_dim") or _first(config, "hidden_size") / heads
    unrotated = _first(config, "qk_nope_head_dim")  # of latent attention
    latent_query = unrotated + _first(config, "qk_rope_head_dim")
    if layer.startswith("q_b_proj"):
        sizes: list[float] = [latent_query]
    elif layer.startswith("kv_b_proj"):
        sizes = [unrotated + _first(config, "v_head_dim")]
    elif layer.startswith(_KEY_OR_VALUE):
        heads, sizes = _first(config, *_KEY_HEADS, "num_k_heads") or heads, [size]
    else:
        sizes = [size, latent_query] if layer.startswith(_QUERY) else []
    return heads if outputs / heads in sizes else 0
