"""`schuss quality`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from schuss.cli._options import DeviceOption, Names, output_option


def command(
    study: Annotated[
        Names, typer.Option(help="demo, low-rate or finetune. Repeatable.", show_default="demo and low-rate")
    ] = None,
    formats: Annotated[
        Names, typer.Option("--format", help="Compare only this one, such as split8-int8. Repeatable.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps in a run.", show_default="by study")] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="Runs of each format.", show_default="by study")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Runs at a time, each on one thread.")] = 1,
    device: DeviceOption = None,
    json_file: Annotated[Path | None, output_option("Also write the results here.", "--json")] = None,
) -> None:
    """Train with each storage format, and compare its held-out loss with that of torch's fp32 AdamW."""
    from dataclasses import asdict, replace

    from schuss._tools.bench.runner import check_choice
    from schuss._tools.machine import choose_device, describe
    from schuss._tools.quality import runs, table

    check_choice("--study", study or (), runs.STUDIES)
    check_choice("--format", formats or (), runs.FORMATS)
    where = choose_device(device)
    names = list(dict.fromkeys([runs.REFERENCE, *(formats or runs.FORMATS)]))
    chosen = [runs.STUDIES[name] for name in dict.fromkeys(study or ("demo", "low-rate"))]
    chosen = [replace(one, steps=steps or one.steps, seeds=seeds or one.seeds) for one in chosen]

    typer.echo(describe(where))
    finished = []
    for run in runs.run_all(chosen, names, where, workers):
        finished.append(run)
        typer.echo(f"{run.study.title}, {run.format}, seed {run.seed}: {run.loss:.4f}", err=True)
    records = []
    for one in chosen:
        rows = table.rows([run for run in finished if run.study == one])
        typer.echo("\n" + table.markdown(one, rows))
        records.append(asdict(one) | {"rows": list(map(asdict, rows))})
    if json_file:
        json_file.write_text(json.dumps({"machine": describe(where), "studies": records}, indent=2) + "\n")
