"""Turns a function of the step into a schedule, which is plain data."""

import math
from collections.abc import Callable, Iterator

from schuss.dialects._schedules import Clock, Schedule, sequence, shape

TOLERANCE = 1e-6  # of the peak
MAX_STEPS = 10_000_000
MAX_PIECES = 2_000  # A step reads its schedules anew, which takes time.

Point = tuple[int, float]


def sampled(factor: Callable[[int], float], clock: Clock, total: int) -> Schedule:
    """Straight pieces that are within TOLERANCE of `factor` at each step up to `total`, and then hold."""
    if clock.after(MAX_STEPS) < total:
        raise ValueError(f"is a function that would be read at more than {MAX_STEPS:,} steps.")

    def points() -> Iterator[Point]:
        for step in range(1, MAX_STEPS + 1):
            position = clock.after(step)
            if not math.isfinite(value := factor(position)):
                raise ValueError(f"gives {value} at step {step}.")
            yield position, max(value, 0.0)
            if position >= total:
                return

    corners = _corners(points())
    stages: list[Schedule | float] = [(last := next(corners))[1]]
    milestones: list[float] = []
    for corner in corners:
        if len(stages) > MAX_PIECES:
            raise ValueError(f"is a function that takes more than {MAX_PIECES:,} straight pieces to follow.")
        stages.append(shape("linear", last[1], corner[1], corner[0] - last[0]))
        milestones.append(last[0])
        last = corner
    return sequence(stages, milestones)


def _corners(points: Iterator[Point]) -> Iterator[Point]:
    """The first and last points, and each one after which no line from the last corner passes near all."""
    corner = previous = next(points)
    yield corner
    least, most = -math.inf, math.inf  # the slopes that pass near the points since the corner
    for x, y in points:
        if not least <= (y - corner[1]) / (x - corner[0]) <= most:
            corner, least, most = previous, -math.inf, math.inf
            yield corner
        least = max(least, (y - TOLERANCE - corner[1]) / (x - corner[0]))
        most = min(most, (y + TOLERANCE - corner[1]) / (x - corner[0]))
        previous = x, y
    if previous is not corner:
        yield previous
