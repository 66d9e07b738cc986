"""`schuss plan`."""

import enum
import json
import textwrap
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from schuss.cli import _recipe_file as shared
from schuss.cli._options import RulesOption, output_option

if TYPE_CHECKING:
    from schuss._plan import Plan

# The options that can have a schedule, and the keys of those schedules.
_SCHEDULED = {
    "lr": "schedule",
    "weight_decay": "weight_decay_schedule",
    "max_grad_norm": "clip_schedule",
    "max_grad_norm_ratio": "clip_schedule",
}
_POINTS = 2000
_MAX_LABELS = 12
_WIDTH = 110


class _DType(str, enum.Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class _Device(str, enum.Enum):
    cuda = "cuda"
    cpu = "cpu"


def command(
    file: shared.File,
    model: Annotated[
        str, typer.Option(metavar="NAME_OR_DIR", help="A transformers model. Only its config.json is read.")
    ],
    dtype: Annotated[_DType | None, typer.Option(help="Of the weights. By default, the model's own.")] = None,
    plot: Annotated[Path | None, output_option("Draw the schedules into this .png, .svg or .pdf.")] = None,
    dialect: shared.Dialect = None,
    lr: shared.Rate = None,
    total_steps: shared.TotalSteps = None,
    warmup_steps: shared.WarmupSteps = None,
    settings: shared.Settings = None,
    as_json: shared.AsJson = False,
    world_size: Annotated[int, typer.Option(min=1, help="How many ranks train the model.")] = 1,
    fsdp: Annotated[
        bool, typer.Option("--fsdp", help="FSDP2 shards the model. Otherwise each rank has all weights.")
    ] = False,
    device: Annotated[
        _Device, typer.Option(help="Where the run will be. It need not be here.")
    ] = _Device.cuda,
    rules: RulesOption = None,
) -> None:
    """Show which rule a config gives each of a model's tensors and why, and the memory that a rank needs."""
    import schuss
    from schuss._tools.weightless import weightless_model

    given = shared.keywords(
        settings, dialect=dialect, lr=lr, total_steps=total_steps, warmup_steps=warmup_steps
    )
    file.stat()  # before the seconds that importing transformers takes
    weightless = weightless_model(model, dtype.value if dtype else None)
    with shared.plain_warnings():
        planned = schuss.plan(weightless, file, **given)
        memory = planned.memory(world_size, fsdp=fsdp, device=device.value)
    if plot:
        _draw(planned, plot, total_steps)
    if as_json:
        typer.echo(json.dumps(planned.to_dict() | {"memory": memory.to_dict()}, indent=2))
    else:
        typer.echo("\n".join([str(planned), "", *_reasons(planned), "", str(memory)]))


def _reasons(planned: "Plan") -> list[str]:
    """Each reason under the names that it holds for, with * for the numbers of layers."""
    patterns: dict[str, Counter[str]] = {}
    for number, group in enumerate(planned.groups):
        for name, reason in zip(group.names, group.reasons, strict=True):
            pattern = ".".join("*" if part.isdigit() else part for part in name.split("."))
            patterns.setdefault(f"Group {number}: {reason}", Counter())[pattern] += 1
    lines = []
    for reason, counts in patterns.items():
        lines += textwrap.wrap(reason, _WIDTH)
        lines += [f"  {name}" + (f" ({count:,})" if "*" in name else "") for name, count in counts.items()]
    return lines


def _draw(planned: "Plan", path: Path, total_steps: int | None) -> None:
    """One panel for each option that has a schedule, with one line for the groups that agree on it."""
    from matplotlib.figure import Figure

    # A little past the horizon, to show the value that stays.
    last = (
        total_steps or round(1.1 * max((group.horizon or 0 for group in planned.groups), default=0)) or 1000
    )
    steps = sorted({round(last * point / _POINTS) for point in range(_POINTS + 1)})
    panels: dict[str, dict[tuple[float, ...], list[int]]] = {}
    for key, schedule in _SCHEDULED.items():
        if key == "lr" or any(group.options.get(schedule) is not None for group in planned.groups):
            for index, group in enumerate(planned.groups):
                if group.options.get(key) is not None:
                    values = tuple(group.value_at(key, step) or 0.0 for step in steps)
                    panels.setdefault(key, {}).setdefault(values, []).append(index)
    if not panels:
        raise ValueError("There is no learning rate to plot.")

    figure = Figure(figsize=(8, 3 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axis, (key, lines) in zip(axes, panels.items(), strict=True):
        for values, groups in lines.items():
            listed = ", ".join(map(str, groups[:_MAX_LABELS])) + (", ..." if groups[_MAX_LABELS:] else "")
            axis.plot(steps, values, label=f"group {listed}")
        axis.set_ylabel(key)
        if len(lines) <= _MAX_LABELS:
            axis.legend()
    axes[-1].set_xlabel("step")
    figure.savefig(path)
