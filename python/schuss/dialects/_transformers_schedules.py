"""The schedules that transformers' Trainer makes of `lr_scheduler_type`."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

from schuss._recipe import rule_defaults
from schuss.dialects._context import Context
from schuss.dialects._schedules import Clock, Schedule, need_horizon, ratio, sequence, shape
from schuss.dialects._section import Options, Section

_CLOCK = Clock()
_COSINES = ("cosine", "cosine_with_min_lr", "cosine_warmup_with_min_lr")
_BY_LOSS = ("reduce_lr_on_plateau", "greedy")
NAMES = (
    *("linear", *_COSINES, "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"),
    *("inverse_sqrt", "warmup_stable_decay", *_BY_LOSS),
)


@dataclass(frozen=True)
class Run:
    lr: float
    length: int | None  # In steps. None if the run is measured in epochs.
    warmup: int = 0

    @property
    def total(self) -> int:
        return need_horizon(self.length, "there is no 'max_steps', and an epoch's depends on the data")


def rate_and_length(arguments: Section, context: Context) -> Run:
    stated = max(arguments.count("max_steps", None, low=-1) or 0, 0)
    return Run(context.lr(arguments.number("learning_rate", 5e-5)), context.total_steps() or stated or None)


def read_run(arguments: Section, context: Context) -> Run:
    """A warm-up below 1 is a share of the run, which before transformers 5 was `warmup_ratio`."""
    run = rate_and_length(arguments, context)
    share = arguments.number("warmup_ratio", None, high=1)
    stated = arguments.number("warmup_steps", 0, high=2**53)
    warmup = context.warmup_steps()
    if warmup is None:
        share = stated or share
        warmup = int(stated) if stated >= 1 or not share else math.ceil(run.total * share)
    return Run(run.lr, run.length, warmup)


def has_own_warmup(rule: Options) -> bool:
    """Trainer hands the warm-up to Schedule-Free's AdamW and SGD as well as to the scheduler."""
    return "warmup_steps" in rule_defaults(rule["rule"])


def _scheduler_options(arguments: Section) -> Section:
    """Trainer also takes them as JSON in a text."""
    key = "lr_scheduler_kwargs"
    if not isinstance(text := arguments.get(key), str):
        return arguments.section(key)
    try:
        options = json.loads(text)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, Mapping):
        arguments.fail(key, 'must be a dictionary, or JSON such as {"min_lr": 1e-6}.')
    return Section(options, (key,))


def trainers_schedule(
    arguments: Section,
    rule: Options,
    run: Run,
    context: Context,
    key: str = "lr_scheduler_type",
    default: str = "linear",
    phases: Options | None = None,
) -> Schedule:
    """`phases` are defaults for the lengths of `warmup_stable_decay`."""
    name, options = arguments.choice(key, NAMES, default), _scheduler_options(arguments)
    if name in _BY_LOSS:
        why = "which follows a metric. Choose constant, and attach that scheduler to the optimizer."
        arguments.fail(key, f"is {name}, {why}")
    if name.startswith("constant"):
        context.warn_of_unread(options)
        has_its_own = has_own_warmup(rule)
        warms_up = name == "constant_with_warmup" or (context.warmup_steps() is not None and not has_its_own)
        if run.warmup and not warms_up and not has_its_own:
            context.warn(arguments, key, "is constant, which has no warm-up. constant_with_warmup has.")
        return _CLOCK.named("constant", run.warmup if warms_up else 0)
    if name == "warmup_stable_decay":
        schedule = _warmup_stable_decay(options, run, phases or {})
    else:
        schedule = _cosine(name, options, run) if name in _COSINES else _decay(name, options, run)
    options.check_all_read()
    return schedule


def _decay(name: str, options: Section, run: Run) -> Schedule:
    if name == "inverse_sqrt":
        timescale = options.count("timescale", None, low=1) or run.warmup or 10_000
        return _CLOCK.named(name, run.warmup, timescale_steps=timescale)
    if name == "cosine_with_restarts":
        return _CLOCK.named("cosine", run.warmup, run.total, cycles=options.count("num_cycles", 1, low=1))
    if name == "polynomial":
        floor = ratio(options.number("lr_end", 1e-7, high=run.lr), run.lr)
        power = options.positive("power", 1)
        return _CLOCK.named(name, run.warmup, run.total, final_ratio=floor, exponent=power)
    return _CLOCK.named(name, run.warmup, run.total)


def _cosine(name: str, options: Section, run: Run) -> Schedule:
    floor, cycles, warmup = 0.0, options.positive("num_cycles", 0.5), run.warmup
    if name != "cosine" and options.only_one("min_lr", "min_lr_rate") == "min_lr":
        floor = ratio(options.number("min_lr"), run.lr)
    elif name != "cosine":
        floor = options.number("min_lr_rate")
    fall = _wave(floor, max(run.total - warmup, 1), cycles)
    if name == "cosine_warmup_with_min_lr":  # It counts this step too.
        start = options.number("warmup_lr_rate", None)
        rise = shape("linear", 1 / max(warmup, 1) if start is None else start, 1, max(warmup - 1, 1))
        return sequence([rise, fall | {"offset": 1}], [warmup])
    if cycles == 0.5:
        return _CLOCK.named("cosine", warmup, run.total, final_ratio=floor)
    return sequence([shape("linear", 0, 1, warmup), fall], [warmup])


def _wave(floor: float, length: int, cycles: float) -> Schedule:
    """A cosine from 1 that goes through `cycles` whole periods in `length` steps."""
    return shape("cosine", 1, floor, length / (2 * cycles), **{} if cycles == 0.5 else {"hold": False})


def _warmup_stable_decay(options: Section, run: Run, phases: Options) -> Schedule:
    key = "num_decay_steps"
    decay = options.count(key, phases[key]) if key in phases else options.count(key)
    stable = options.count("num_stable_steps", phases.get("num_stable_steps"))
    start = run.total - decay if stable is None else run.warmup + stable
    if start < run.warmup:
        options.fail(key, f"is {decay}, which leaves no room for the warm-up. Shorten either.")
    floor, kinds = options.number("min_lr_ratio", 0.0), ("linear", "cosine", "1-sqrt")
    kind = options.choice("warmup_type", kinds, "linear")
    rise = shape(kind, floor, 1, run.warmup)
    if kind == "1-sqrt":
        rise = shape("polynomial", floor, 1, run.warmup, exponent=0.5)
    falls = {
        "linear": shape("linear", 1, floor, decay),
        "cosine": _wave(floor, decay, options.positive("num_cycles", 0.5)),
        "1-sqrt": shape("power", 1, floor, decay, exponent=0.5),
    }
    fall = falls[options.choice("decay_type", kinds, "cosine")]
    return sequence([rise, 1, fall, floor], [run.warmup, start, start + decay])
