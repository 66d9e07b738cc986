"""Judges each format against the reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from schuss._tools.quality.runs import FORMATS, REFERENCE, Run, Study

_BOUND = 0.01


@dataclass(frozen=True)
class Row:
    format: str
    first_losses: list[float]
    losses: list[float]  # by seed
    change: float  # of the mean, relative to the reference's
    within: bool  # the bound, or the spread of the reference's own runs


def rows(runs: Sequence[Run]) -> list[Row]:
    reference = [run.loss for run in runs if run.format == REFERENCE]
    allowed = max(_BOUND, (max(reference) - min(reference)) / fmean(reference))

    def row(name: str) -> Row:
        own = [run for run in runs if run.format == name]
        change = fmean(run.loss for run in own) / fmean(reference) - 1
        first = [run.first_loss for run in own if run.first_loss is not None]
        return Row(name, first, [run.loss for run in own], change, abs(change) <= allowed)

    return [row(name) for name in dict.fromkeys(run.format for run in runs)]


def markdown(study: Study, rows: Sequence[Row]) -> str:
    lines = [
        f"{study.title}: {study.steps} steps at a peak learning rate of {study.lr:g}, "
        f"from a held-out loss of {fmean(rows[0].first_losses):.4f}.",
        "",
        "| Weights | `master` | `state_dtype` | Held-out loss | By seed | Against fp32 | Within the bound |",
        "|---|---|---|--:|---|--:|---|",
    ]
    for row in rows:
        dtype, options = FORMATS[row.format]
        verdict = [f"{row.change:+.2%}", "yes" if row.within else "**no**"]
        cells = [
            str(dtype).removeprefix("torch."),
            options.get("master", ""),
            options.get("state_dtype", "fp32"),
            f"{fmean(row.losses):.4f}",
            ", ".join(f"{loss:.4f}" for loss in row.losses),
            *(["torch's AdamW", ""] if row.format == REFERENCE else verdict),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
