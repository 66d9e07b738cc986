"""Trains the same model on the same batches with several optimizers."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table
from torch import nn
from torch.optim import Optimizer

import schuss
from schuss._tools.demo.model import GPT
from schuss._tools.demo.text import Corpus
from schuss._tools.demo.training import MAX_GRAD_NORM, History, scheduled, torchs_adamw, train

Entrant = Callable[[nn.Module], Optimizer]

_ADAMW: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}


def schuss_and_torch(steps: int) -> dict[str, Entrant]:
    def with_schuss(model: nn.Module) -> Optimizer:
        return scheduled(schuss.AdamW(model.parameters(), **_ADAMW, max_grad_norm=MAX_GRAD_NORM), steps)

    def with_torch(model: nn.Module) -> Optimizer:
        return scheduled(torchs_adamw(model, **_ADAMW), steps)

    def with_8_bits(model: nn.Module) -> Optimizer:
        recipe = {**_ADAMW, "max_grad_norm": MAX_GRAD_NORM, "master": "split8", "state_dtype": "int8"}
        return scheduled(schuss.build(model.bfloat16(), recipe), steps)

    return {"schuss AdamW": with_schuss, "torch fused AdamW": with_torch, "schuss 8-bit, bf16": with_8_bits}


def from_recipes(paths: Sequence[Path], steps: int) -> dict[str, Entrant]:
    """Each is called by its file's stem, or by its path where stems repeat."""
    stems = [path.stem for path in paths]
    names = stems if len(set(stems)) == len(stems) else map(str, paths)
    return {
        name: partial(schuss.build, recipe=path, total_steps=steps)
        for name, path in zip(names, paths, strict=True)
    }


def race(
    entrants: dict[str, Entrant],
    corpus: Corpus,
    steps: int,
    device: torch.device,
    console: Console,
    *,
    seed: int = 0,
) -> dict[str, History]:
    def run(entrant: Entrant, steps: int, **options: Any) -> History:
        model = GPT(seed=seed).to(device)
        return train(model, entrant(model), corpus.batches(seed=seed), steps, **options)

    # A trial step finds a bad recipe before any wait, and keeps one-time costs off the first entrant's clock.
    for name, entrant in entrants.items():
        try:
            run(entrant, 1)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error

    columns = (*Progress.get_default_columns()[1:], MofNCompleteColumn(), TextColumn("{task.fields[loss]}"))
    with Progress(TextColumn("{task.description}", markup=False), *columns, console=console) as progress:
        tasks = {name: progress.add_task(name, total=steps, loss="") for name in entrants}

        def advance(name: str, loss: float) -> None:
            progress.update(tasks[name], advance=1, loss=f"loss {loss:.3f}")

        held_out = corpus.held_out()
        return {
            name: run(entrant, steps, held_out=held_out, evaluations=10, after_step=partial(advance, name))
            for name, entrant in entrants.items()
        }


def summary(histories: dict[str, History], *, with_goal: bool = False) -> Table:
    """`with_goal` adds the first evaluation at which each has reached the first one's final loss."""
    goal = next(iter(histories.values())).final_held_out
    headings = ["Training\nloss", "Held-out\nloss", "Optimizer\nms/step", "Whole run\ns", "State\nMB"]
    headings += [f"Steps to\n{goal:.4f}"] if with_goal else []
    table = Table(Column("Optimizer", overflow="fold"), *(Column(text, justify="right") for text in headings))
    for name, history in histories.items():
        reached = next((str(step) for step, loss in history.held_out.items() if loss <= goal), "never")
        table.add_row(
            name,
            f"{history.final_loss:.4f}",
            f"{history.final_held_out:.4f}",
            f"{1e3 * statistics.median(history.optimizer_seconds):.2f}",
            f"{sum(history.seconds):.1f}",
            f"{history.state_bytes / 1e6:.2f}",
            *([reached] if with_goal else []),
        )
    return table
