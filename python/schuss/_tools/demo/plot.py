"""Loss against steps and against time."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from schuss._tools.demo.training import History

_LINE_STYLES = ("-", "--", "-.", ":")


def save_plot(histories: dict[str, History], title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for i, (name, history) in enumerate(histories.items()):
        steps = np.arange(1, len(history.losses) + 1)
        evaluated = np.array(list(history.held_out)) - 1
        # Equal runs lie on top of each other, so each has its own dashes.
        style = _LINE_STYLES[i % len(_LINE_STYLES)]
        label = f"{name}: {history.final_held_out:.3f}, state {history.state_bytes / 1e6:.1f} MB"
        for axes, x in ((by_step, steps), (by_time, np.cumsum(history.seconds))):
            axes.plot(x, history.losses, color=f"C{i}", alpha=0.2, linewidth=0.8)
            held_out = list(history.held_out.values())
            axes.plot(x[evaluated], held_out, color=f"C{i}", linestyle=style, marker=".", label=label)
    by_step.set(xlabel="step", ylabel="loss (nats per byte)")
    by_time.set(xlabel="training time (s)")
    for axes in (by_step, by_time):
        axes.grid(alpha=0.3)
    legend = by_step.legend(title="held-out loss (faint: training loss)")
    # File names are not formulas, whatever dollar signs they hold.
    for text in (*legend.get_texts(), figure.suptitle(title)):
        text.set_parse_math(False)
    figure.savefig(path, dpi=130, format="png")
