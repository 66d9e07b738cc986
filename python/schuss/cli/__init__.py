"""The `schuss` command.

A command imports torch and matplotlib inside its function, so that `--help` answers at once.
"""

from typing import Any

import typer
from typer.core import TyperGroup

from schuss.cli import bench, demo, info, precompile, quality
from schuss.cli.convert import convert
from schuss.cli.plan import plan


class _Commands(TyperGroup):
    """Shows what the user can mend as one message, not as a traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Typer ends quietly when the reader of a pipe has left.
        except (ValueError, OSError) as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from error


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _main() -> None:
    """A fused optimizer engine for training language models."""


app.command()(convert)
app.command()(plan)
app.command("demo")(demo.command)
app.command("bench")(bench.command)
app.command("quality")(quality.command)
app.command("info")(info.command)
app.command("precompile")(precompile.command)
