"""OLMo-core's schedulers."""

import itertools
from collections.abc import Mapping
from typing import Any

from schuss.dialects._context import Context
from schuss.dialects._olmo_core_objects import function_schedule, is_function
from schuss.dialects._schedules import (
    Clock,
    Schedule,
    need_horizon,
    power_law,
    ratio,
    sequence,
    shape,
    with_tail,
)
from schuss.dialects._section import Section, suggestion

_SCHEDULERS = {
    "constant": "ConstantScheduler",
    "constant_with_warmup": "ConstantWithWarmup",
    "cos_with_warmup": "CosWithWarmup",
    "linear_with_warmup": "LinearWithWarmup",
    "half_cos_with_warmup": "HalfCosWithWarmup",
    "inv_sqrt_with_warmup": "InvSqrtWithWarmup",
    "cos_with_warmup_and_linear_decay": "CosWithWarmupAndLinearDecay",
    "wsd": "WSD",
    "power_lr": "PowerLR",
    "wsds": "WSDS",
    "exponential": "ExponentialScheduler",
    "composable": "ComposableScheduler",
    "sequential": "SequentialScheduler",
}


def kind_of(section: Section, classes: Mapping[str, str]) -> str:
    """The short name of the class that an object names by `_CLASS_` or by `type`. Nothing is imported."""
    if "_CLASS_" not in section:
        return str(section.choice("type", classes))
    section.pass_over("type")
    stated = section.text("_CLASS_").strip().rpartition(".")[2]
    for kind, class_name in classes.items():
        if class_name.lower() == stated.lower():
            return kind
    section.fail(
        "_CLASS_", f"names the unknown class '{stated[:80]}'. {suggestion(stated, classes.values())}"
    )


def _known(total: int | None) -> int:
    return need_horizon(total, "'trainer.max_duration' is absent or in epochs")


class SchedulerReader:
    """Each method takes a scheduler, its peak rate and its horizon, and gives a factor on that rate."""

    def __init__(self, clock: Clock, context: Context, nested: bool = False) -> None:
        self._clock = clock
        self._context = context
        self._nested = nested

    def read(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        kind = "function" if is_function(scheduler) else kind_of(scheduler, _SCHEDULERS)
        for key, usual in (("lr_field", "lr"), ("initial_lr_field", "initial_lr")):
            scheduler.refuse_if(key, scheduler.text(key, usual) != usual, "a schedule on another field")
        # Saved files hold the classes' private fields too.
        scheduler.pass_over("units", *(key for key in scheduler.unread() if key.startswith("_")))
        schedule: Schedule = getattr(self, f"_{kind}")(scheduler, lr, total)
        scheduler.check_all_read()
        return schedule

    def _function(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        return function_schedule(scheduler, lr, _known(total), self._clock, self._context)

    def _constant(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        return {"name": "constant"}

    def _constant_with_warmup(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        start, warmup = self._warmup(scheduler, lr, total)
        return self._clock.named("constant", warmup, initial_ratio=start)

    def _cos_with_warmup(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        return self._decay("cosine", scheduler, lr, total)

    def _linear_with_warmup(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        return self._decay("linear", scheduler, lr, total)

    def _half_cos_with_warmup(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        total = self._t_max(scheduler, total)
        start, warmup = self._warmup(scheduler, lr, total)
        floor, fall = scheduler.number("alpha_f", 0.1), max(total - warmup, 0)
        second_half = shape("cosine", 1, floor, 2 * fall, offset=fall)
        return sequence([shape("linear", start, (1 + floor) / 2, warmup), second_half], [warmup])

    def _inv_sqrt_with_warmup(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        start, warmup = self._warmup(scheduler, lr, total, least=1)
        floor = scheduler.number("alpha_f", 0.1)
        return self._clock.named("inverse_sqrt", warmup, initial_ratio=start, final_ratio=floor)

    def _cos_with_warmup_and_linear_decay(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        cosine = self._decay("cosine", scheduler, lr, total)
        end, decay = self._tail(scheduler, lr, _known(total))
        start = _known(total) - decay
        return sequence([cosine, shape("linear", self._clock.value_at(cosine, start), end, decay)], [start])

    def _wsd(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        total = _known(total)
        (start, warmup), (end, decay) = self._warmup(scheduler, lr, total), self._tail(scheduler, lr, total)
        if warmup + decay <= total:
            return self._clock.named("wsd", warmup, total, decay=decay, initial_ratio=start, final_ratio=end)
        return with_tail(shape("linear", start, 1, warmup), 1, shape("linear", 1, end, decay), total - decay)

    def _power_lr(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        total = _known(total)
        start, warmup = self._warmup(scheduler, lr, total, least=1)
        end, decay = self._tail(scheduler, lr, total)
        exponent = scheduler.number("b", -0.51, low=-10, high=0)
        tail = shape("linear", (max(total - decay, 1) / warmup) ** exponent, end, decay)
        return with_tail(shape("linear", start, 1, warmup), power_law(warmup, exponent), tail, total - decay)

    def _wsds(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        periods = scheduler.each("period_lengths", lambda items, i: items.count(i, low=1))
        peaks = scheduler.each("period_lr_multipliers", Section.positive, [1.0] * len(periods))
        if not periods or len(peaks) != len(periods):
            scheduler.fail("period_lengths", "must have one or more items, and as many as the multipliers.")
        start, warmup = self._warmup(scheduler, lr, periods[0])
        stages: list[Any] = [shape("linear", start, peaks[0], warmup)]
        milestones: list[float] = []
        reached = warmup
        for period, peak, period_end in zip(periods, peaks, itertools.accumulate(periods), strict=True):
            end, decay = self._tail(scheduler, lr, period, fraction=None)
            if reached > period_end - decay:
                scheduler.fail(
                    "period_lengths", f"has a period of {period}, too short for its warm-up and decay."
                )
            stages += [peak, shape("linear", peak, end, decay)]
            milestones += [reached, period_end - decay]
            reached = period_end
        return sequence(stages, milestones, earlier=True)

    def _exponential(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        return shape("exponential", ratio(scheduler.positive("lr_min", 1e-9), lr), 1, _known(total))

    def _composable(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        self._context.warn_of_keywords(scheduler, "stages", "have lengths of their own", "total_steps")
        stages: list[Schedule] = []
        for stage in scheduler.sections("stages"):
            start = _stage_rate(stage, "start_lr", lr, stages[-1]["end"] if stages else 1.0)
            stages.append(_stage(stage, lr, start))
        if not stages:
            scheduler.fail("stages", "is empty. Give a stage.")
        return self._overridden(scheduler, lr, {"sequence": stages})

    def _sequential(self, scheduler: Section, lr: float, total: int | None) -> Schedule:
        children = scheduler.sections("schedulers")
        key = self._context.spelling(scheduler, "schedulers_max", "schedulers_max_steps")
        lengths = scheduler.each(key, lambda items, i: items.count(i, low=1))
        if not children or len(children) - len(lengths) not in (0, 1):
            scheduler.fail(key, "must give the length of each of 'schedulers' but the last.")
        reader = SchedulerReader(self._clock, self._context, nested=True)
        stages: list[Schedule] = []
        milestones: list[float] = []
        peak, elapsed = 1.0, 0
        for child, length in zip(children, [*lengths[: len(children) - 1], None], strict=True):
            left = None if total is None else total - elapsed
            is_last = length is None or (left is not None and left <= length)
            stage = reader.read(child, peak * lr, left if is_last else length)
            stages.append(stage if peak == 1 else {"product": [peak, stage]})
            if length is None or is_last:
                break
            peak *= self._clock.value_at(stage, length)
            elapsed += length
            milestones.append(elapsed)
        return self._overridden(scheduler, lr, sequence(stages, milestones, earlier=True))

    def _overridden(self, scheduler: Section, lr: float, schedule: Schedule) -> Schedule:
        if "override_decay" not in scheduler:
            return schedule
        override = scheduler.section("override_decay")
        start = override.count("start")
        return sequence([schedule, _stage(override, lr, self._clock.value_at(schedule, start))], [start])

    def _decay(self, name: str, scheduler: Section, lr: float, total: int | None) -> Schedule:
        total = self._t_max(scheduler, total)
        start, warmup = self._warmup(scheduler, lr, total)
        floor = scheduler.number("alpha_f", 0.1)
        return self._clock.named(name, warmup, total, initial_ratio=start, final_ratio=floor)

    def _t_max(self, scheduler: Section, total: int | None) -> int:
        t_max = scheduler.count("t_max", None, low=1)
        overridden = not self._nested and self._context.total_steps() is not None
        return _known(total if t_max is None or overridden else t_max)

    def _warmup(self, scheduler: Section, lr: float, total: int | None, least: int = 0) -> tuple[float, int]:
        """Its first factor and its length."""
        key = self._context.spelling(scheduler, "warmup", "warmup_steps")
        in_fraction = scheduler.only_one(key, "warmup_fraction") == "warmup_fraction"
        if not self._nested and (steps := self._context.warmup_steps()) is not None:
            length = self._clock.after(steps)
        elif in_fraction:
            length = round(_known(total) * scheduler.number("warmup_fraction", high=1))
        else:
            length = scheduler.count(key)
        if length < least:
            scheduler.fail(key, "is 0, but this schedule is a power of the position over it. Give a warm-up.")
        return ratio(scheduler.number("warmup_min_lr", 0.0, high=lr), lr), length

    def _tail(
        self, scheduler: Section, lr: float, total: int, fraction: float | None = 0.1
    ) -> tuple[float, int]:
        """Its last factor and its length. Files omit a null `decay_fraction`, so a lone `decay` wins."""
        key = self._context.spelling(scheduler, "decay", "decay_steps")
        stated = scheduler.only_one(key, "decay_fraction")
        if stated == key or (stated is None and fraction is None):
            length = scheduler.count(key)
        else:
            length = round(total * scheduler.number("decay_fraction", fraction, high=1))
        if length > total:
            scheduler.fail(key, f"is {length}, more than the whole {total}. Shorten it.")
        return ratio(scheduler.number("decay_min_lr", 0.0), lr), length


def _stage(stage: Section, lr: float, start: float) -> Schedule:
    kind = stage.choice("shape", ("linear", "cosine"), "linear")
    schedule = shape(kind, start, _stage_rate(stage, "end_lr", lr, None), stage.count("duration", low=1))
    stage.pass_over("_CLASS_")
    stage.check_all_read()
    return schedule


def _stage_rate(stage: Section, key: str, lr: float, default: float | None) -> float:
    stated = stage.only_one(key, f"{key}_fraction")
    if stated is None and default is not None:
        return default
    return ratio(stage.number(key), lr) if stated == key else float(stage.number(f"{key}_fraction"))
