"""The `schuss` command.

A command imports torch and matplotlib inside its function, so that `--help` answers at once.
"""

from typing import Any

import typer
from typer.core import TyperGroup

from schuss.cli import bench, convert, demo, info, plan, precompile, quality


class _Commands(TyperGroup):
    """Shows what the user can mend as one message, not as a traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Typer ends quietly when the reader of a pipe has left.
        except (ValueError, OSError) as error:
            message = str(error)
            if isinstance(error, OSError) and error.filename:
                message = f"{error.filename}: {error.strerror}."
            typer.echo(f"Error: {message}", err=True)
            raise typer.Exit(1) from error


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _main() -> None:
    """A fused optimizer engine for training language models."""


app.command("convert")(convert.command)
app.command("plan")(plan.command)
app.command("demo")(demo.command)
app.command("bench")(bench.command)
app.command("quality")(quality.command)
app.command("info")(info.command)
app.command("precompile")(precompile.command)
