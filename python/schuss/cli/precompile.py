"""`schuss precompile`."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from schuss.cli._options import RulesOption
from schuss.cli._recipe_file import Dialect, Settings, keywords, plain_warnings

Group = dict[str, Any]

_DTYPES = ("float32", "bfloat16", "float16")


def command(
    arch: Annotated[
        list[str], typer.Option(help="A GPU architecture, such as sm_90 for an H100. Repeatable.")
    ],
    recipe: Annotated[
        Path | None,
        typer.Option(help="Compile what this recipe needs.", show_default="every rule with its defaults"),
    ] = None,
    dialect: Dialect = None,
    settings: Settings = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(help="The parameters' type. Repeatable.", show_default="float32 and bfloat16"),
    ] = None,
    rules: RulesOption = None,
) -> None:
    """Fill the cache of CUDA kernels without a GPU, as on a cluster's login node."""
    architectures = [_architecture(name) for name in arch]
    weights = dtype or _DTYPES[:2]
    for name in weights:
        if name not in _DTYPES:
            raise ValueError(f"--dtype cannot be '{name}'. Choose from: {', '.join(_DTYPES)}.")

    import torch  # It loads its own NVRTC, which the engine then finds.

    from schuss import _engine, load_recipe

    # Without a rank GaLore projects nothing, and its kernels are the same for every rank.
    groups: list[Group] = [
        {"rule": rule} | ({"rank": 1} if _engine.rule_traits(rule).projected else {})
        for rule in _engine.rule_names(with_users=True)
    ]
    if recipe or settings or dialect:
        with plain_warnings():
            loaded = load_recipe(recipe or {}, **keywords(settings, dialect=dialect))
            groups = list(_groups_of(loaded.to_dict()))
    types = [(weight, grad) for weight in weights for grad in dict.fromkeys((weight, "float32"))]
    jobs = [(number, group, *pair) for group, pair, number in product(groups, types, architectures)]
    files = set(_engine.precompile(*jobs[0]))  # alone, as it has the kernels that the others share
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        files.update(*pool.map(lambda job: _engine.precompile(*job), jobs))
    if recipe:  # An optimizer's users' rules share one kernel for its stages.
        names = [group["rule"] for group in groups]
        files.update(*(_engine.precompile_stages(number, names) for number in architectures))
    typer.echo(f"{len(files)} kernels are in {Path(files.pop()).parent}")


def _architecture(name: str) -> int:
    if match := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?", name.strip().lower()):
        return int(match[1] + match[2])
    raise ValueError(f"--arch cannot be '{name}'. Write it as sm_90 or 9.0.")


def _groups_of(recipe: Group) -> Iterator[Group]:
    """The options of each group that some model could get: any of the entries, applied in order."""
    from schuss import _engine
    from schuss._step.groups import checked_group, defaults_for

    # An engine option that the rule's name implies holds for the groups with other rules too.
    defaults = _engine.rule_defaults(recipe["rule"])
    recipe = {key: defaults[key] for key in defaults.keys() & _engine.engine_defaults().keys()} | recipe
    groups = {_essence(recipe): recipe}
    if "transposed" in defaults:  # a matrix rule
        fallback = {"rule": "adamw"} | recipe.get("fallback", {})
        fallback = defaults_for(fallback, recipe["rule"], recipe) | fallback
        groups[_essence(fallback)] = fallback
    for entry in recipe.get("groups", []):
        for below in list(groups.values()):
            group = {"rule": below["rule"], **defaults_for(entry, below["rule"], below), **entry}
            groups.setdefault(_essence(group), group)
    for group in groups.values():
        # Entries whose options exclude each other cannot select the same parameter.
        with suppress(ValueError):
            yield checked_group(group["rule"], group)


def _essence(group: Group) -> frozenset[tuple[str, Any]]:
    """What a kernel can depend on. Of a number, that is only whether it is zero."""
    from schuss._engine import is_option

    return frozenset(
        (key, value if isinstance(value, str | None) else bool(value))
        for key, value in group.items()
        if key == "rule" or is_option(group["rule"], key)
    )
