"""Options that several commands take."""

import runpy
from pathlib import Path
from typing import Annotated, Any

import typer

Names = list[str] | None
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a GPU where there is one")
]


def _in_a_folder(path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}. Create it, or choose another path.")
    return path


def output_option(description: str, *names: str) -> Any:
    """A file that is written after a long run, and so is checked before it."""
    return typer.Option(*names, help=description, dir_okay=False, writable=True, callback=_in_a_folder)


def _run_files(files: list[Path] | None) -> list[Path] | None:
    for file in files or ():
        runpy.run_path(str(file))
    return files


RulesOption = Annotated[
    list[Path] | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        callback=_run_files,
        help="Run this Python file first, to register the rules that it defines. Repeatable.",
    ),
]
