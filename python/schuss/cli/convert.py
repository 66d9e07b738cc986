"""`schuss convert`."""

import json

import typer

from schuss.cli._options import RulesOption
from schuss.cli._recipe_file import (
    AsJson,
    Dialect,
    File,
    Rate,
    Settings,
    TotalSteps,
    WarmupSteps,
    keywords,
    plain_warnings,
)


def command(
    file: File,
    dialect: Dialect = None,
    lr: Rate = None,
    total_steps: TotalSteps = None,
    warmup_steps: WarmupSteps = None,
    settings: Settings = None,
    as_json: AsJson = False,
    rules: RulesOption = None,
) -> None:
    """Print the recipe that a config stands for."""
    import yaml

    from schuss.dialects import load_recipe

    given = keywords(settings, dialect=dialect, lr=lr, total_steps=total_steps, warmup_steps=warmup_steps)
    with plain_warnings():
        recipe = load_recipe(file, **given).to_dict()
    if as_json:
        typer.echo(json.dumps(recipe, indent=2))
    else:
        typer.echo(yaml.safe_dump(recipe, sort_keys=False, default_flow_style=None, width=110), nl=False)
