"""`schuss bench`."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from schuss.cli._options import DeviceOption, Names, output_option


def command(
    suite: Annotated[Names, typer.Option(help="Run only this suite, such as core. Repeatable.")] = None,
    row: Annotated[Names, typer.Option(help="Run only this row, such as clip. Repeatable.")] = None,
    model: Annotated[
        Names,
        typer.Option(
            metavar="DIR_OR_NAME",
            help="The shapes to step: of a transformers model, or built in, such as gpt2-12m. Repeatable.",
            show_default="gpt2-124m, and on a GPU llama-1b too",
        ),
    ] = None,
    device: DeviceOption = None,
    quick: Annotated[bool, typer.Option("--quick", help="Leave out slow peers: those that compile.")] = False,
    seconds: Annotated[
        float | None,
        typer.Option(min=0, help="Time to spend on each comparison.", show_default="3, or 0.3 on a GPU"),
    ] = None,
    also_isa: Annotated[
        str | None,
        typer.Option(help="Run again with this instruction set.", show_default="avx2 on an AVX-512 CPU"),
    ] = None,
    json_file: Annotated[
        Path | None, output_option("Also write the results here, after each row.", "--json")
    ] = None,
    list_rows: Annotated[bool, typer.Option("--list", help="Only list the rows that would run.")] = False,
) -> None:
    """Time an optimizer step, or with --suite iterations whole iterations, against torch and other peers."""
    from schuss import _engine
    from schuss._tools.bench import runner, torchrun
    from schuss._tools.machine import choose_device

    where = choose_device(device)
    on_cpu = where.type == "cpu"
    on_ranks = torchrun.is_under_torchrun()
    if on_ranks:
        if also_isa or set(suite or ()) - {"ranks", "overlap"}:
            raise ValueError("Under torchrun only the suites 'ranks' and 'overlap' run, without --also-isa.")
        suite = suite or ["ranks"]
    elif also_isa:
        if not on_cpu:
            raise ValueError("--also-isa is about the CPU. Add --device cpu.")
        runner.check_choice("--also-isa", [also_isa], _engine.instruction_sets())
    elif on_cpu and _engine.instruction_set() == "avx512":
        also_isa = "avx2"
    if seconds is None:
        seconds = 3 if on_cpu else 0.3

    def save(*runs: dict[str, Any]) -> None:
        if json_file and not (on_ranks and os.environ["RANK"] != "0"):
            json_file.write_text(json.dumps({"runs": runs}, indent=2) + "\n")

    with torchrun.joined(where) if on_ranks else nullcontext(where) as own:
        selection = runner.Selection(own, suite or (), row or (), model or (), seconds, quick)
        if list_rows:
            for name, entry, workload in selection.cases():
                typer.echo(f"{name:<10} {entry.key:<12} {workload.model:<10} {entry.title}")
            return
        report = runner.run(selection, save)
    if also_isa:
        save(report, runner.run_with(also_isa, selection))
    if failed := runner.failed_rows(report):
        raise ValueError(f"These rows failed, each with a traceback above: {', '.join(failed)}.")
