"""Plain text for logs and terminals."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], numbers_from: int | None = None) -> list[str]:
    """Lines with aligned columns. Those from `numbers_from` on are aligned at their right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    left = len(widths) if numbers_from is None else numbers_from
    pads = [str.ljust if i < left else str.rjust for i in range(len(widths))]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)).rstrip()
        for row in rows
    ]
