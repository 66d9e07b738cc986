"""`schuss info`."""

import typer


def command() -> None:
    """Show the version, instruction set, threads and GPUs."""
    import torch

    from schuss import _engine
    from schuss._tools.machine import gpus

    facts = {
        "schuss": _engine.version(),
        "torch": torch.__version__,
        "instruction set": f"{_engine.instruction_set()} (of {', '.join(_engine.instruction_sets())})",
        "threads": torch.get_num_threads(),
        **({f"GPU {name}": card for name, card in gpus().items()} or {"GPU": "none"}),
    }
    for name, value in facts.items():
        typer.echo(f"{name:<17}{value}")
