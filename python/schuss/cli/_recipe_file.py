"""The arguments that the commands which read a config share."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

File = Annotated[Path, typer.Argument(help="A recipe, or another codebase's config.", metavar="FILE")]
Dialect = Annotated[
    str | None,
    typer.Option(help="The codebase, such as megatron or axolotl. By default, it is recognised."),
]
Rate = Annotated[float | None, typer.Option(help="The peak learning rate.")]
TotalSteps = Annotated[int | None, typer.Option(help="The length of the run.")]
WarmupSteps = Annotated[int | None, typer.Option(help="The length of the warm-up.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Any other keyword, with its value in YAML. May be repeated."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def keywords(settings: list[str] | None, **options: Any) -> dict[str, Any]:
    """The keywords of `load_recipe` that were given."""
    from schuss.dialects._yaml import read_yaml

    given = {key: value for key, value in options.items() if value is not None}
    for setting in settings or ():
        key, equals, text = setting.partition("=")
        if not equals or key in given:
            raise ValueError(f"--set takes KEY=VALUE and each key once, but got '{setting}'.")
        if key in ("model", "recipe", "predicates"):
            raise ValueError(f"--set cannot give '{key}', which is no key of a recipe.")
        try:
            given[key] = read_yaml(text)
        except ValueError as error:
            raise ValueError(f"--set {key}: {error}") from None
    return given


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows warnings without the place in our source."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
        yield
