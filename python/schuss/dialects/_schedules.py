"""Writes schedules in the recipe's format. The engine evaluates them."""

from dataclasses import dataclass
from typing import Any

from schuss._recipe import Recipe
from schuss.dialects._section import Options, Section, config_error

Schedule = Options


@dataclass(frozen=True)
class Clock:
    """What a dialect's schedules count."""

    first_step: int = 0
    count_skipped: bool = False
    tokens_per_step: int | list[Any] | None = None  # None counts steps.

    def attach(self, schedule: Schedule) -> Schedule:
        position: Options = {"first_step": self.first_step, "count_skipped": self.count_skipped}
        if self.tokens_per_step is not None:
            position |= {"unit": "tokens", "tokens_per_step": self.tokens_per_step}
        return schedule | {key: value for key, value in position.items() if value}

    def after(self, steps: int) -> int:
        """The length of the first `steps` steps."""
        sizes = self.tokens_per_step
        growing, final = (sizes[:-1], sizes[-1]) if isinstance(sizes, list) else ([], sizes or 1)
        length = 0
        for count, size in growing:
            length += min(count, steps) * size
            steps -= min(count, steps)
        return int(length + steps * final)

    def named(self, name: str, warmup: float, total: float | None = None, **others: float) -> Schedule:
        """A named schedule. `decay` is a length too, and ratios of 0 are left to their default."""
        unit = "steps" if self.tokens_per_step is None else "tokens"
        lengths = {"warmup": warmup, "total": total, "decay": others.pop("decay", None)}
        schedule = {f"{key}_{unit}": whole(length) for key, length in lengths.items() if length is not None}
        return {"name": name, **schedule, **{key: value for key, value in others.items() if value}}

    def value_at(self, schedule: Schedule, position: int) -> float:
        clock = Clock(tokens_per_step=None if self.tokens_per_step is None else 1)
        return Recipe(lr=1.0, schedule=clock.attach(schedule)).lr_at(position)


def new_stage(schedule: Schedule, section: Section, key: str) -> Schedule:
    """A schedule that starts at 0 after a load. The stage is named after `key`, the path of that checkpoint.

    The path is not resolved, since that may need the disk.
    """
    return schedule | {"stage": f"after {section.data.get(key) or 'a load'}"}


def whole(number: float) -> float:
    return int(number) if abs(number) < 2**53 and number == int(number) else number


def ratio(rate: float, lr: float) -> float:
    """An absolute rate as a factor on the peak rate."""
    if rate and not lr:
        raise ValueError(f"The schedule has the rate {rate:g}, which needs a peak rate above 0.")
    return rate / lr if rate else 0.0


def need_horizon(total: int | None, why: str) -> int:
    if total is None:
        raise config_error(
            f"The schedule needs the length of the run, but {why}. Pass total_steps.", "total_steps"
        )
    return total


def shape(kind: str, start: float, end: float, length: float, **others: Any) -> Schedule:
    return {"shape": kind, "start": start, "end": end, "length": whole(max(length, 0)), **others}


def sequence(stages: list[Any], milestones: list[float], earlier: bool = False) -> Schedule:
    """Stages in a row. With `earlier`, a milestone belongs to the stage that ends there."""
    boundary = {"boundary": "earlier"} if earlier else {}
    return {"sequence": stages, "milestones": [whole(milestone) for milestone in milestones], **boundary}


def shifted(schedule: Schedule, offset: float) -> Schedule:
    """The schedule from `offset` on."""
    if not offset:
        return schedule
    has_own_position = schedule.keys() & {"repeat", "stair", "offset"}
    return ({"product": [schedule]} if has_own_position else schedule) | {"offset": whole(offset)}


def power_law(timescale: float, exponent: float, start: float = 1.0) -> Schedule:
    """start (1 + x / timescale)^exponent."""
    return shape("power", 0, start, timescale, exponent=exponent, offset=whole(timescale), hold=False)


def geometric(factor: float, period: float, start: float = 1.0, stairs: bool = False) -> Schedule:
    """start factor^(x / period), for ever."""
    stair = {"stair": whole(period)} if stairs else {}
    return {"product": [start, shape("exponential", 1, factor, period, hold=False, **stair)]}


def with_tail(warmup: Schedule, body: Any, tail: Schedule, tail_start: float) -> Schedule:
    """A warm-up, a body and a final fall. Where the warm-up and the fall overlap, the warm-up wins."""
    length = warmup["length"]
    if length < tail_start:
        return sequence([warmup, body, tail], [length, tail_start], earlier=True)
    return sequence([warmup, shifted(tail, length - tail_start)], [length], earlier=True)
