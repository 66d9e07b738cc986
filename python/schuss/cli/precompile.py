"""`schuss precompile`."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

_DTYPES = ("float32", "bfloat16", "float16")


def command(
    arch: Annotated[
        list[str], typer.Option(help="A GPU architecture, such as sm_90 for an H100. Repeatable.")
    ],
    recipe: Annotated[
        Path | None,
        typer.Option(help="Compile what this recipe needs.", show_default="every rule with its defaults"),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(help="The parameters' type. Repeatable.", show_default="float32 and bfloat16"),
    ] = None,
) -> None:
    """Fill the cache of CUDA kernels without a GPU, as on a cluster's login node."""
    architectures = [_architecture(name) for name in arch]
    weights = dtype or _DTYPES[:2]
    for name in weights:
        if name not in _DTYPES:
            raise ValueError(f"--dtype cannot be '{name}'. Choose from: {', '.join(_DTYPES)}.")

    import torch  # It loads its own NVRTC, which the engine then finds.

    from schuss import _engine

    groups = list(_groups_of(recipe)) if recipe else [{"rule": rule} for rule in _engine.rule_names()]
    types = [(weight, grad) for weight in weights for grad in dict.fromkeys((weight, "float32"))]
    jobs = [(number, group, *pair) for number, group, pair in product(architectures, groups, types)]
    files = set(_engine.precompile(*jobs[0]))  # alone, as it has the kernels that the others share
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        files.update(*pool.map(lambda job: _engine.precompile(*job), jobs))
    typer.echo(f"{len(files)} kernels are in {Path(files.pop()).parent}")


def _architecture(name: str) -> int:
    if match := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?", name.strip().lower()):
        return int(match[1] + match[2])
    raise ValueError(f"--arch cannot be '{name}'. Write it as sm_90 or 9.0.")


def _groups_of(path: Path) -> Iterator[dict[str, Any]]:
    """The options of the default group, then with each entry alone, and with it on top of all earlier ones."""
    import schuss
    from schuss._groups import defaults_for

    default: dict[str, Any] = {"rule": "adamw", **schuss.load_recipe(path).to_dict()}
    stacked = default
    yield default
    for entry in default.get("groups", []):
        for below in (default, stacked):
            stacked = {"rule": below["rule"], **defaults_for(entry, below["rule"], below), **entry}
            yield stacked
