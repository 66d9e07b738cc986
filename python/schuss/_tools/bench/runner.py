"""Picks rows, measures them and prints the table as it grows."""

import gc
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from schuss import _engine
from schuss._distributed.collectives import is_distributed
from schuss._tools.bench import own_model, suites
from schuss._tools.bench.harness import Result, Row, first_line
from schuss._tools.bench.workloads import MODELS, Workload
from schuss._tools.machine import describe

_DEFAULT_MODELS = {"cpu": ("gpt2-124m",), "cuda": ("gpt2-124m", "llama-1b")}
_ON_REQUEST = ("iterations", "launch")
# What runs on the user's own model unless a suite or a row is chosen.
_OWN_MODEL_ROWS = ("clip", "bf16", "split8")
_FAILED = "failed: "


def check_choice(option: str, chosen: Sequence[str], known: Collection[str]) -> None:
    for name in chosen:
        if name not in known:
            raise ValueError(f"There is no {option} {name} here. Choose from: {', '.join(known)}.")


def _suite(name: str) -> Any:
    return importlib.import_module(f"{suites.__name__}.{name}")


@dataclass(frozen=True)
class Selection:
    """The user's choices. An empty one means the default."""

    device: torch.device
    suites: Sequence[str]
    rows: Sequence[str]
    models: Sequence[str]
    seconds: float
    quick: bool

    def cases(self) -> list[tuple[str, Row, Workload]]:
        """Each row to measure, with its suite's name, once for each model."""
        names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
        check_choice("--suite", self.suites, names)
        # The suite "iterations" loads a model itself.
        named = [name for name in self.models if name not in MODELS and set(self.suites) != {"iterations"}]
        own = {name: own_model.shapes_of(name, self.device) for name in named}
        keys = self.rows or (_OWN_MODEL_ROWS if own and not self.suites else ())
        rows = [
            (name, row)
            for name in dict.fromkeys(self.suites or [name for name in names if name not in _ON_REQUEST])
            for row in _suite(name).rows(self.device, self.models)
        ]
        check_choice("--row", self.rows, dict.fromkeys(row.key for _, row in rows))
        return [
            (name, row, Workload(model, self.device, self.seconds, self.quick, own.get(model)))
            for name, row in rows
            if row.key in keys or not keys
            for model in row.models or self.models or _DEFAULT_MODELS[self.device.type]
        ]


def _measure(row: Row, workload: Workload) -> Iterator[Result]:
    try:
        for result in row.measure(workload):
            # The targets were set for the built-in models.
            yield replace(result, at_least=None, at_most=None) if workload.own_shapes else result
    except torch.OutOfMemoryError:
        yield Result("the rest of this row", note="out of memory")
    except Exception as error:
        if is_distributed():  # The other ranks are still in this row.
            raise
        traceback.print_exc()
        yield Result("the rest of this row", note=_FAILED + first_line(error))
    gc.collect()


def _table(results: Sequence[Result]) -> Table:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.2f}" if value < 100 else f"{value:.0f}"

    has_targets = any((result.at_least, result.at_most) != (None, None) for result in results)
    figures = {"schuss ms": 9, "peer ms": 7, "result": 10, "target" if has_targets else "": 7}
    columns = (Column(heading, justify="right", min_width=width) for heading, width in figures.items())
    table = Table(
        Column(min_width=35), *columns, Column(), box=None, padding=(0, 0, 0, 1), header_style="dim"
    )
    for result in results:
        unit = result.unit if result.unit == "x" else f" {result.unit}"
        bounds = (("≥", result.at_least), ("≤", result.at_most))
        verdicts = {True: Text("met", "green"), False: Text("missed", "bold red"), None: Text()}
        table.add_row(
            result.measure + (f" ({result.note})" if result.note else ""),
            number(result.schuss_ms),
            number(result.peer_ms),
            "" if result.value is None else number(result.value) + unit,
            " ".join(f"{sign}{bound:.3g}{unit}" for sign, bound in bounds if bound is not None),
            verdicts[result.met],
        )
    return table


def failed_rows(report: dict[str, Any]) -> list[str]:
    return [record["row"] for record in report["results"] if record["note"].startswith(_FAILED)]


def run(selection: Selection, save: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Prints the table, and returns it as plain data. `save` gets that after each row."""
    cases = selection.cases()
    console = Console(markup=False, highlight=False)
    machine = describe(selection.device)
    console.print(machine, "Medians of interleaved steps. A ratio is the peer's time over ours.", sep="\n")
    records: list[dict[str, Any]] = []
    report = {
        "machine": machine,
        "device": str(selection.device),
        "instruction_set": _engine.instruction_set(),
        "threads": torch.get_num_threads(),
        "results": records,
    }
    for suite, row, workload in cases:
        console.print(f"\n{row.key}: {row.title} ({workload.model})", style="bold")
        with console.status("measuring", refresh_per_second=1):
            results = list(_measure(row, workload))
        console.print(_table(results))
        case = {"suite": suite, "row": row.key, "title": row.title, "model": workload.model}
        records += [case | asdict(result) | {"met": result.met} for result in results]
        save(report)

    for suite in dict.fromkeys(suite for suite, _, _ in cases):
        if summary := getattr(_suite(suite), "summary", None):
            console.print("", summary([r for r in records if r["suite"] == suite]), sep="\n", soft_wrap=True)
    if verdicts := [record["met"] for record in records if record["met"] is not None]:
        console.print(f"\nTargets: {verdicts.count(True)} met, {verdicts.count(False)} missed.")
    return report


def run_with(instruction_set: str, selection: Selection) -> dict[str, Any]:
    """Runs again in a process where schuss and torch are both held to another instruction set.

    Slow peers are left out: they are compiled for all that this CPU has.
    """
    for_torch = instruction_set if instruction_set.startswith("avx") else "default"
    environment = os.environ | {"SCHUSS_ISA": instruction_set, "ATEN_CPU_CAPABILITY": for_torch}
    choices = {"suite": selection.suites, "row": selection.rows, "model": selection.models}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        arguments = ["--device=cpu", "--quick", f"--seconds={selection.seconds}", f"--json={report}"]
        arguments += [f"--{option}={name}" for option, names in choices.items() for name in names]
        print(flush=True)
        if subprocess.run([sys.executable, "-m", "schuss", "bench", *arguments], env=environment).returncode:
            raise ChildProcessError(f"The run with {instruction_set} failed; see its output above.")
        result: dict[str, Any] = json.loads(report.read_text())["runs"][0]
    return result
