"""`schuss demo`."""

from pathlib import Path
from typing import Annotated

import typer

from schuss.cli._options import DeviceOption, RulesOption, output_option


def command(
    data: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="Text to train on.", show_default="Python's language reference"
        ),
    ] = None,
    recipe: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True, dir_okay=False, help="Race this recipe, not schuss against torch. Repeat for more."
        ),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps for each optimizer, and a recipe's length.")] = 400,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="Chooses the first weights and the batches.")
    ] = 0,
    device: DeviceOption = None,
    plot: Annotated[Path, output_option("Where to save the plot, a PNG.")] = Path("schuss-demo.png"),
    rules: RulesOption = None,
) -> None:
    """Train a small GPT with schuss, with torch and with 8-bit state, or race recipes. Plot the losses."""
    from rich.console import Console

    from schuss._tools.demo import race
    from schuss._tools.demo.model import GPT
    from schuss._tools.demo.plot import save_plot
    from schuss._tools.demo.text import Corpus
    from schuss._tools.machine import choose_device, describe

    where = choose_device(device)
    corpus = Corpus(data)
    entrants = race.from_recipes(recipe, steps) if recipe else race.schuss_and_torch(steps)
    size = sum(parameter.numel() for parameter in GPT().parameters())
    source = data.name if data else "Python's language reference"
    title = f"A GPT of {size / 1e6:.2f}M parameters on {source} ({corpus.size / 1e3:,.0f} kB)"

    console = Console(markup=False, highlight=False)
    console.print(title, describe(where), sep="\n")
    histories = race.race(entrants, corpus, steps, where, console, seed=seed)
    console.print(race.summary(histories, with_goal=len(recipe or ()) > 1))
    save_plot(histories, title, plot)
    console.print(f"Saved {plot}", soft_wrap=True)
