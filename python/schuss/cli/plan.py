"""`schuss plan`."""

import enum
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from schuss.cli import _recipe_file as shared
from schuss.cli._options import output_option

if TYPE_CHECKING:
    import torch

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


class _DType(str, enum.Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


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
) -> None:
    """Show the groups that a config makes of a model's parameters, and the size of their state."""
    import schuss

    given = shared.keywords(
        settings, dialect=dialect, lr=lr, total_steps=total_steps, warmup_steps=warmup_steps
    )
    # Importing transformers takes seconds, and it takes a folder that is not there for a malformed name.
    file.stat()
    if model.startswith((".", "/", "~")) and not Path(model).exists():
        raise ValueError(f"--model {model}: there is no such folder.")
    try:
        weightless = _weightless_model(model, dtype)
    except Exception as error:  # transformers has no common class for the faults of a config.
        raise ValueError(f"--model {model}: {error}") from error
    with shared.plain_warnings():
        planned = schuss.plan(weightless, file, **given)
    if plot:
        _draw(planned, plot, total_steps)
    typer.echo(json.dumps(planned.to_dict(), indent=2) if as_json else planned)


def _weightless_model(name: str, dtype: _DType | None) -> "torch.nn.Module":
    import torch

    try:
        import transformers
    except ImportError:
        raise ValueError("transformers is needed. Install it with: pip install transformers") from None

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    dtypes = {"dtype": getattr(torch, dtype.value) if dtype else config.dtype or torch.float32}
    with torch.device("meta"):
        for architecture in config.architectures or ():
            stated = getattr(transformers, architecture, None)
            if isinstance(stated, type) and issubclass(stated, transformers.PreTrainedModel):
                return stated._from_config(config, **dtypes)  # type: ignore[no-any-return]
        auto = (
            transformers.AutoModelForSeq2SeqLM
            if config.is_encoder_decoder
            else transformers.AutoModelForCausalLM
        )
        return auto.from_config(config, **dtypes)  # type: ignore[no-any-return]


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
