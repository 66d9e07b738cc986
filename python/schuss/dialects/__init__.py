"""Reads a recipe from our own files, and from the configs of other training codebases."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from schuss._recipe import Recipe
from schuss.dialects import (
    _axolotl,
    _cerebras,
    _deepspeed,
    _gpt_neox,
    _llama_factory,
    _megatron,
    _olmo,
    _olmo_core,
    _protenix,
    _torchtitan,
    _transformers,
)
from schuss.dialects._context import Context
from schuss.dialects._documents import read_document, read_words
from schuss.dialects._flags import has_flags, read_flags
from schuss.dialects._limits import check_limits
from schuss.dialects._olmo_core_objects import ConfigObject, as_document
from schuss.dialects._recognition import recognise, unwrap_export
from schuss.dialects._section import Options, Section, config_error, is_list

__all__ = ["load_recipe"]

RecipeSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Sequence[str] | Recipe | ConfigObject

_TRANSLATORS = {
    "olmo": _olmo.translate,
    "olmo-core": _olmo_core.translate,
    "megatron": _megatron.translate,
    "deepspeed": _deepspeed.translate,
    "cerebras": _cerebras.translate,
    "protenix": _protenix.translate,
    "gpt-neox": _gpt_neox.translate,
    "torchtitan": _torchtitan.translate,
    "transformers": _transformers.translate,
    "axolotl": _axolotl.translate,
    "llama-factory": _llama_factory.translate,
}


def load_recipe(
    source: RecipeSource, /, dialect: str | None = None, *, fp16: bool | None = None, **keywords: Any
) -> Recipe:
    """Reads a recipe, or the optimizer's part of another codebase's training config.

    Args:
        source: a path, a parsed config or one of OLMo-core's objects, or a command line as a list or as text.
        dialect: schuss, olmo, olmo-core, megatron, deepspeed, cerebras, protenix, gpt-neox, torchtitan,
            transformers, axolotl or llama-factory. By default it is recognised by the content.
        fp16: whether the parameters are float16, for a config that leaves that to the model.
        keywords: override the config, or fill what it leaves open: `lr`, `total_steps`, `warmup_steps`, ...

    Raises:
        ValueError: names the file and the key that is wrong, or that schuss cannot honour.
    """
    if isinstance(source, Recipe):
        return Recipe(source, **keywords)
    arguments = Section({"dialect": dialect, "fp16": fp16})
    dialect = arguments.choice("dialect", ("schuss", *_TRANSLATORS), None)
    fp16 = arguments.flag("fp16", None)
    is_command_line = isinstance(source, str) and has_flags(source) and not os.path.exists(source)
    path = Path(source) if isinstance(source, str | os.PathLike) and not is_command_line else None
    context = Context(keywords, path.parent if path else Path(), fp16)
    origin = f"{path}: " if path else ""
    try:
        document = read_document(path) if path else read_words(source) if isinstance(source, str) else source
        config, is_flags = _as_config(document, context)
        dialect = dialect or recognise(config, is_flags)
        if dialect != "schuss":
            origin = f"{path or 'The config'} ({dialect}): "
        recipe = Recipe(_translate(config, is_flags, dialect, context), **context.keywords_left())
    except ValueError as error:
        raise config_error(f"{origin}{error}", getattr(error, "missing_key", None)) from None
    for message in context.warnings:
        warnings.warn(origin + message, stacklevel=2)
    return recipe


def _as_config(document: Any, context: Context) -> tuple[Mapping[str, Any], bool]:
    """The dictionary that a document stands for, and whether its keys are flags."""
    check_limits(document)
    document = as_document(document)
    if isinstance(document, Mapping):
        return unwrap_export(document), False
    if not is_list(document) or not document:
        found = "is empty" if document is None or is_list(document) else "is neither a dictionary nor flags"
        raise ValueError(f"It {found}. A config has keys with values, such as 'lr: 3e-4'.")
    flags, hidden = read_flags(document)
    for variable in hidden:
        context.warnings[f"{variable} is not expanded, so any flags in it are not read."] = None
    return flags, True


def _translate(config: Mapping[str, Any], is_flags: bool, dialect: str, context: Context) -> Options:
    if is_flags and dialect == "protenix":
        config = _protenix.nest(config)
    elif is_flags and dialect in ("transformers", "llama-factory"):
        config = {flag.lstrip("-").replace("-", "_"): value for flag, value in config.items()}
    elif is_flags != (dialect == "megatron"):
        raise ValueError(f"It {'is' if is_flags else 'is not'} a list of flags. Choose another dialect.")
    if dialect == "schuss":
        return dict(config)
    if dialect != "cerebras":
        context.total_steps()  # Without a horizon it changes nothing. Cerebras' schedules fix their own.
    return _TRANSLATORS[dialect](config, context)
