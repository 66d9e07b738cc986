"""Cerebras' schedulers. They state absolute values, which become a peak and a factor on it."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from schuss.dialects._context import Context
from schuss.dialects._schedules import Clock, Schedule, geometric, power_law, sequence, shape
from schuss.dialects._section import Section, as_number, suggestion

_KINDS = (
    *("Constant", "PiecewiseConstant", "Linear", "Polynomial", "CosineDecay", "Exponential"),
    *("InverseExponentialTimeDecay", "InverseSquareRootDecay", "Step", "MultiStep", "Multiplicative"),
    *("CosineAnnealing", "CosineAnnealingWarmRestarts", "Cyclic", "OneCycle", "Lambda"),
    *("Sequential", "Chained", "ScalePerParam"),
)
_NAMES = {kind + suffix: kind for kind in _KINDS for suffix in ("LR", "WD", "")} | {
    "ChainedScheduler": "Chained"
}

# Each value's names: that of an LR scheduler, that of a WD scheduler, and those from before release 2.0.
_VALUE_KEYS = {
    "value": ("learning_rate", "val"),
    "values": ("learning_rates", "vals", "values"),
    "start": ("initial_learning_rate", "initial_val", "learning_rate", "base_lr"),
    "end": ("end_learning_rate", "end_val"),
    "base": ("base_lr", "base_val"),
    "max": ("max_lr", "max_val"),
}


@dataclass(frozen=True)
class Scheduler:
    section: Section
    key: str  # The option that it drives.
    peak: float
    schedule: Schedule
    tags: list[str | None]  # None stands for the parameters without a tag.

    @property
    def schedule_key(self) -> str:
        return "schedule" if self.key == "lr" else "weight_decay_schedule"


Node = tuple[str, Section]  # A scheduler's name and its arguments.


def named_section(holder: Section, names: Iterable[str]) -> Node:
    """Reads `{Name: {...}}`."""
    if len(holder.data) != 1:
        holder.fail(None, f"must have one key, the name of a class, but has {len(holder.data)}.")
    (key,) = holder.data
    for name in names:
        if name.lower() == str(key).strip().lower():
            return name, holder.section(key)
    holder.fail(key, f"is not a known class. {suggestion(str(key), names)}")


def read_v2(init: Section, context: Context) -> list[Scheduler]:
    """Schedulers that run side by side."""
    return [_scheduler([_node(item)], context) for item in init.sections("schedulers", [])]


def read_v1(optimizer: Section, context: Context) -> list[Scheduler]:
    """A constant rate, or schedulers that run in sequence."""
    rate = optimizer.get("learning_rate")
    if rate is None or as_number(rate) is not None or isinstance(rate, str):
        return []
    nodes = [_node(item) for item in optimizer.sections("learning_rate")]
    if not nodes:
        optimizer.fail("learning_rate", "is empty. Give a rate or a scheduler.")
    ways = ("chained", "ChainedLR", "sequential", "SequentialLR")
    modes = [section.choice("main_scheduler", ways, "sequential").lower() for _, section in nodes]
    return [_scheduler(nodes, context, chained=any(mode.startswith("chained") for mode in modes))]


def _node(item: Section) -> Node:
    if isinstance(item.data.get("scheduler"), str):
        return item.choice("scheduler", _NAMES), item
    return named_section(item, _NAMES)


def _scheduler(nodes: list[Node], context: Context, chained: bool = False) -> Scheduler:
    name, section = nodes[0]

    def read(reader: _Reader) -> Schedule:
        return reader.chain(nodes) if chained else reader.in_sequence(nodes)

    is_decay = name.endswith("WD")
    survey = _Reader(context, is_decay, unit=1.0)
    read(survey)
    peak = max(survey.values, default=0.0)
    schedule = read(_Reader(context, is_decay, unit=peak or 1.0))
    return Scheduler(section, "weight_decay" if is_decay else "lr", peak, schedule, _tags(nodes[0]))


def _tags(node: Node) -> list[str | None]:
    name, section = node
    tags: list[str | None] = section.each("param_group_tags", lambda items, i: items.text(i, None), [])
    if not tags and _NAMES[name] == "ScalePerParam":
        return _tags(_node(section.section("scheduler")))
    return tags


class _Reader:
    """Translates schedulers with their values in multiples of `unit`, and notes the values that it meets."""

    def __init__(self, context: Context, is_decay: bool, unit: float) -> None:
        self._context = context
        self._is_decay = is_decay
        self._unit = unit
        self.values: list[float] = []

    def in_sequence(self, nodes: list[Node]) -> Schedule:
        milestones = self._milestones(nodes)
        stages = [self._read(node) for node in nodes]
        return sequence(stages, milestones) if milestones else stages[0]

    def chain(self, nodes: list[Node]) -> Schedule:
        """The first, times each of the others over its own initial value."""
        factors: list[Any] = [self._read(nodes[0])]
        for node in nodes[1:]:
            absolute = _Reader(self._context, self._is_decay, unit=1.0)
            schedule = absolute._read(node)
            initial = node[1].number(_VALUE_KEYS["start"][self._is_decay], None) or Clock().value_at(
                schedule, 0
            )
            if not initial:
                node[1].fail(None, "starts at 0, so it is no factor. Put it first in the chain.")
            factors += [schedule, 1 / initial]
        return {"product": factors}

    def _milestones(self, nodes: list[Node]) -> list[float]:
        return list(itertools.accumulate(self._duration(node) for node in nodes[:-1]))

    def _duration(self, node: Node) -> int:
        name, section = node
        if _NAMES[name] == "Sequential":
            return sum(map(self._duration, self._children(section)))
        return self._length(section)

    def _children(self, s: Section) -> list[Node]:
        children = [_node(item) for item in s.sections("schedulers")]
        if not children:
            s.fail("schedulers", "is empty. Give a scheduler.")
        return children

    def _read(self, node: Node) -> Schedule:
        name, s = node
        if name.endswith("LR" if self._is_decay else "WD"):
            s.fail(None, "mixes a schedule of the rate with one of the weight decay. Use one kind.")
        schedule = self._translate(_NAMES[name], s)
        s.pass_over("param_group_tags", "total_iters", "steps", "decay_steps", "cycle")
        self._context.warn_of_unread(s)
        return schedule

    def _translate(self, kind: str, s: Section) -> Schedule:
        match kind:
            case "Sequential":
                children = self._children(s)
                if s.each("milestones", Section.count, None) not in (None, self._milestones(children)):
                    s.fail("milestones", "must be the running sums of the schedulers' total_iters.")
                return self.in_sequence(children)
            case "Chained":
                return self.chain(self._children(s))
            case "ScalePerParam":  # The muP factors apply once, with or without it.
                return self._read(_node(s.section("scheduler", required=True)))
            case "Constant":
                return {"shape": "constant", "value": self._value(s, "value")}
            case "PiecewiseConstant":
                values = s.each(self._key(s, "values"), lambda items, i: self._noted(items.number(i)))
                return self._stairs(s, values)
            case "Linear" | "CosineDecay":
                curve = "linear" if kind == "Linear" else "cosine"
                return shape(curve, self._value(s, "start"), self._value(s, "end"), self._length(s))
            case "Polynomial":
                start, end = self._value(s, "start"), self._value(s, "end")
                return shape("polynomial", start, end, self._length(s), exponent=s.positive("power", 1.0))
            case "Exponential":
                return geometric(
                    s.positive("decay_rate"), self._length(s), self._value(s, "start"), s.flag("staircase")
                )
            case "InverseExponentialTimeDecay":
                return self._inverse_time(s)
            case "InverseSquareRootDecay":
                flat = s.count("warmup_steps", 1, low=1)
                start = self._noted(s.number(self._key(s, "start"), 1.0) * s.number("scale", 1.0) / flat**0.5)
                return sequence([start, power_law(flat, -0.5, start)], [flat])
            case "Step":
                return geometric(
                    s.positive("gamma"), s.count("step_size", low=1), self._value(s, "start"), stairs=True
                )
            case "MultiStep":
                start, gamma = self._value(s, "start"), s.number("gamma")
                steps = len(s.each(self._context.spelling(s, "milestones", "boundaries"), Section.count))
                return self._stairs(
                    s, list(itertools.accumulate([gamma] * steps, float.__mul__, initial=start))
                )
            case "Multiplicative":
                return geometric(s.positive("coefficient"), 1, self._value(s, "start"))
            case "CosineAnnealing":
                return self._annealing(s, "T_max") | {"hold": False}
            case "CosineAnnealingWarmRestarts":
                growth = self._context.spelling(s, "T_mult", "t_mult")
                s.refuse_if(growth, s.count(growth, 1) != 1, "periods that grow")
                cosine = self._annealing(s, "T_0")
                return cosine | {"repeat": cosine["length"]}
            case "Cyclic":
                return self._cyclic(s)
            case "OneCycle":
                return self._one_cycle(s)
        s.fail(None, "needs code, which a config cannot hold. Use torch's LambdaLR on the optimizer.")

    def _key(self, s: Section, value: str) -> str:
        names = _VALUE_KEYS[value]
        return self._context.spelling(s, names[self._is_decay], *names[2:])

    def _value(self, s: Section, value: str) -> float:
        return self._noted(s.number(self._key(s, value)))

    def _noted(self, value: float) -> float:
        self.values.append(value)
        return value / self._unit

    def _length(self, s: Section) -> int:
        return int(s.count(self._context.spelling(s, "total_iters", "steps", "decay_steps"), low=1))

    def _stairs(self, s: Section, values: list[float]) -> Schedule:
        key = self._context.spelling(s, "milestones", "boundaries")
        milestones = s.each(key, Section.count)
        if len(milestones) != len(values) - 1 or milestones != sorted(milestones):
            s.fail(key, f"must be {len(values) - 1} steps in rising order.")
        return sequence(values, milestones)

    def _inverse_time(self, s: Section) -> Schedule:
        """start / (1 + rate x^exponent / length)."""
        start, length, rate = self._value(s, "start"), self._length(s), s.positive("decay_rate")
        decay = power_law(length / rate, -1, start) | ({"stair": length} if s.flag("staircase") else {})
        return {"compose": [decay, shape("power", 0, 1, 1, exponent=s.positive("step_exponent"), hold=False)]}

    def _annealing(self, s: Section, period: str) -> Schedule:
        length = s.count(self._context.spelling(s, period, period.lower()), low=1)
        return shape("cosine", self._value(s, "start"), self._noted(s.number("eta_min", 0.0)), length)

    def _cyclic(self, s: Section) -> Schedule:
        low = self._value(s, "base")
        high = self._noted(s.number(self._key(s, "max"), low=low * self._unit))
        up = s.count("step_size_up", 2000, low=1)
        down = s.count("step_size_down", None, low=1) or up
        rise, fall = shape("linear", 0, high - low, up), shape("linear", high - low, 0, down)
        factors = [sequence([rise, fall], [up]) | {"repeat": up + down}]
        mode = s.choice("mode", ("triangular", "triangular2", "exp_range"), "triangular")
        gamma = s.positive("gamma", 1.0)
        s.pass_over("scale_mode")  # The mode decides it.
        if mode != "triangular":
            factors.append(
                geometric(0.5, up + down, stairs=True) if mode == "triangular2" else geometric(gamma, 1)
            )
        return {"sum": [low, {"product": factors}]}

    def _one_cycle(self, s: Section) -> Schedule:
        start, high = self._value(s, "start"), self._value(s, "max")
        total = s.count("total_steps", 1000, low=1)
        turn = s.number("pct_start", 0.3, high=1) * total - 1
        points = [(0, start), (turn, high), *([(2 * turn, start)] if s.flag("three_phase") else [])]
        points.append((total - 1, start / s.positive("final_div_factor", 1e4)))
        curve = "cosine" if s.choice("anneal_strategy", ("cos", "linear"), "cos") == "cos" else "linear"
        return {"sequence": [shape(curve, a, z, x1 - x0) for (x0, a), (x1, z) in itertools.pairwise(points)]}
