"""A transformers model on the meta device, made from its config.json alone."""

from pathlib import Path

import torch


def weightless_model(name: str, dtype: str | None = None) -> torch.nn.Module:
    """`name` is what was given as --model."""
    # Importing transformers takes seconds, and it takes a folder that is not there for a malformed name.
    if name.startswith((".", "/", "~")) and not Path(name).exists():
        raise ValueError(f"--model {name}: there is no such folder.")
    try:
        return _from_config(name, dtype)
    except Exception as error:  # transformers has no common class for the faults of a config.
        raise ValueError(f"--model {name}: {error}") from error


def _from_config(name: str, dtype: str | None) -> torch.nn.Module:
    try:
        import transformers
    except ImportError:
        raise ValueError("transformers is needed. Install it with: pip install transformers") from None

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    dtypes = {"dtype": getattr(torch, dtype) if dtype else config.dtype or torch.float32}
    with torch.device("meta"):
        for architecture in config.architectures or ():
            stated = getattr(transformers, architecture, None)
            if isinstance(stated, type) and issubclass(stated, transformers.PreTrainedModel):
                return stated._from_config(config, **dtypes)  # type: ignore[no-any-return]
        auto = (
            transformers.AutoModelForSeq2SeqLM
            if config.is_encoder_decoder
            else transformers.AutoModelForCausalLM
        )
        return auto.from_config(config, **dtypes)  # type: ignore[no-any-return]
