"""Megatron-DeepSpeed's schedules of the rate and of the weight decay."""

import math
from typing import Any

from schuss.dialects._context import Context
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
from schuss.dialects._section import Options, Section

_STYLES = (
    "linear",
    "cosine",
    "constant",
    "inverse-square-root",
    "infinite-cosine",
    "infinite-inv-square-root",
)
_ITERATION_FLAGS = ("--train-iters", "--lr-decay-iters", "--lr-warmup-iters")
_SAMPLE_FLAGS = ("--train-samples", "--lr-decay-samples", "--lr-warmup-samples", "--rampup-batch-size")
_MAX_RAMP_STAGES = 1000


def schedules(flags: Section, context: Context, default_decay: float) -> Options:
    """The rate, the weight decay, and the schedules of both."""
    run = _Run(flags, context)
    lr = context.lr(flags.number("--lr", None))
    if lr is None:
        lr = flags.number("--lr")
    rate = _rate(flags, run, lr)
    return {"lr": lr, "schedule": run.clock.attach(rate)} | _weight_decay(flags, run, default_decay)


class _Run:
    """A run's lengths in one unit: tokens if a flag counts them, else the flags' samples or steps."""

    def __init__(self, flags: Section, context: Context) -> None:
        self._flags = flags
        by_samples = [flag for flag in _SAMPLE_FLAGS if flag in flags]
        by_iterations = [flag for flag in _ITERATION_FLAGS if flag in flags]
        if by_samples and by_iterations:
            flags.fail(by_samples[0], f"and '{by_iterations[0]}' mix samples with iterations. Use one unit.")
        self.decays_in_tokens = "--lr-decay-tokens" in flags
        in_tokens = "--lr-warmup-tokens" in flags or self.decays_in_tokens
        in_steps = not by_samples and not in_tokens
        batch = 1 if in_steps else flags.count("--global-batch-size", low=1)
        tokens = flags.count("--seq-length", low=1) if in_tokens else 1
        self._sample = None if in_steps else tokens
        self._suffix, self._item = (
            ("samples", tokens) if by_samples else ("iters", 1 if in_steps else batch * tokens)
        )
        sizes = None if in_steps else _batch_sizes(flags, batch, tokens)
        self.clock = Clock(count_skipped=in_tokens, tokens_per_step=sizes)

        self.length = self._stated("--train")
        self._decay = self._stated("--lr-decay") or self.length
        self._horizon = flags.count("--lr-decay-tokens", self._decay, low=1)
        self._end = flags.count("--train-tokens", None, low=1) if self.decays_in_tokens else None
        flags.pass_over("--train-tokens")
        if (steps := context.total_steps()) is not None:
            self.length = self._decay = self._horizon = self._end = self.clock.after(steps)
        self.warmup = self._warmup(context)

    @property
    def sample(self) -> float:
        """The length of one sample. Few schedules in steps need it, and scripts often compute the batch."""
        return float(self._sample or 1 / self._flags.count("--global-batch-size", 1, low=1))

    @property
    def horizon(self) -> int:
        return self.known(self._horizon)

    @property
    def end(self) -> int:
        """Where a last phase ends."""
        return self._end or self.horizon

    def known(self, length: int | None) -> int:
        if length is None:
            self._flags.check_typos()
        return need_horizon(length, "there is neither --train-iters nor --train-samples")

    def _stated(self, stem: str) -> int | None:
        count = self._flags.count(f"{stem}-{self._suffix}", None)
        return count * self._item if count else None

    def _warmup(self, context: Context) -> float:
        stated = self._stated("--lr-warmup")
        fraction = self._flags.number("--lr-warmup-fraction", None, high=1)
        if stated and fraction is not None:
            self._flags.only_one("--lr-warmup-fraction", f"--lr-warmup-{self._suffix}")
        if (steps := context.warmup_steps()) is not None:
            return self.clock.after(steps)
        if "--lr-warmup-tokens" in self._flags:
            return float(self._flags.count("--lr-warmup-tokens"))
        return float(fraction * (self._decay or self.horizon) if fraction else stated or 0)


def _batch_sizes(flags: Section, batch: int, tokens: int) -> int | list[Any]:
    """The size of each step, which --rampup-batch-size makes grow."""
    ramp = flags.each("--rampup-batch-size", Section.count, None)
    if ramp is None:
        return batch * tokens
    if len(ramp) != 3 or not 0 < ramp[0] <= batch or not ramp[1] or (batch - ramp[0]) % ramp[1]:
        flags.fail(
            "--rampup-batch-size", f"must be a first size, an increment that leads to {batch}, and samples."
        )
    first, increment, samples = ramp
    stages = (batch - first) // increment
    if stages > _MAX_RAMP_STAGES:
        flags.fail(
            "--rampup-batch-size", f"has more than {_MAX_RAMP_STAGES:,} stages. Use a larger increment."
        )
    sizes, consumed = [], 0
    for stage in range(stages):
        size = first + stage * increment
        steps = math.ceil((samples * (stage + 1) / stages - consumed) / size)
        if steps > 0:
            sizes.append([steps, size * tokens])
            consumed += steps * size
    return [*sizes, batch * tokens]


def _rate(flags: Section, run: _Run, lr: float) -> Schedule:
    style = flags.choice("--lr-decay-style", _STYLES, "linear")
    floor = ratio(flags.number("--min-lr", 0.0, high=lr), lr)
    warmup = shape("linear", 0, 1, run.warmup)
    is_whole = run.warmup == int(run.warmup)  # A fraction is not rounded here, as it is in a named schedule.
    if style == "constant" and not flags.flag("--lr_constant_plus_cooldown"):
        return run.clock.named(style, run.warmup) if is_whole else warmup
    if run.warmup >= run.horizon:
        raise ValueError(
            f"The warm-up (--lr-warmup-*, {run.warmup:g}) must end before the decay (--lr-decay-* or "
            f"--train-*, {run.horizon:g}). Shorten it."
        )
    if style in ("linear", "cosine"):
        if is_whole:
            return run.clock.named(style, run.warmup, run.horizon, final_ratio=floor)
        return {"sequence": [warmup, shape(style, 1, floor, run.horizon - run.warmup)]}

    if style == "constant":
        unit = 1 if run.decays_in_tokens else run.sample
        samples = round(run.end / unit)
        length = int(flags.number("--lr_constant_plus_cooldown_frac", 0.05, high=1) * samples) * unit
        schedule = with_tail(warmup, 1, shape("power", 1, floor, length, exponent=0.5), run.end - length)
    elif style == "inverse-square-root":
        knee = max(run.warmup, 1 if run.decays_in_tokens else run.sample)
        schedule = sequence([warmup, {"max": [floor, power_law(knee, -0.5)]}], [knee])
    else:
        schedule = sequence([warmup, _infinite(flags, run, style, lr, floor)], [run.warmup])
    return sequence([schedule, floor], [run.horizon], earlier=True)


def _infinite(flags: Section, run: _Run, style: str, lr: float, floor: float) -> Schedule:
    """A fall to a plateau, the plateau, and a geometric decay to the floor."""
    plateau = ratio(flags.number("--constant-lr", 1.1e-4), lr)
    if not 0 < floor < plateau <= 1:
        flags.fail("--constant-lr", "must be above --min-lr and at most --lr, and --min-lr above 0.")
    fall = flags.number("--lr-cooldown-fraction", 0.65, high=1) * run.horizon
    hold = flags.number("--lr-constant-fraction", 0.001, high=1) * run.horizon
    if run.decays_in_tokens:
        fall, hold = flags.count("--lr-cooldown-tokens", fall), flags.count("--lr-constant-tokens", hold)
    first = shape("cosine", 1, plateau, fall)
    if style == "infinite-inv-square-root" and fall:
        timescale = flags.number("--timescale", 10.0, low=1e-6)
        height = (1 - plateau) / (1 - (1 + timescale) ** -0.5)
        first = power_law(fall / timescale, -0.5) | {"start": 1 - height}
    last = shape("exponential", plateau, floor, run.end - run.warmup - fall - hold)
    return sequence([first, plateau, last], [fall, fall + hold], earlier=True)


def _weight_decay(flags: Section, run: _Run, default: float) -> Options:
    style = flags.choice("--weight-decay-incr-style", ("constant", "linear", "cosine"), "constant")
    if style == "constant":
        for flag in ("--start-weight-decay", "--end-weight-decay"):
            if flag in flags:
                flags.fail(flag, "needs --weight-decay-incr-style linear or cosine.")
        return {"weight_decay": flags.number("--weight-decay", default)}
    end = flags.number("--end-weight-decay")
    ramp = shape(style, ratio(flags.number("--start-weight-decay", high=end), end), 1, run.known(run.length))
    applied_only = Clock(tokens_per_step=run.clock.tokens_per_step)
    return {"weight_decay": end, "weight_decay_schedule": applied_only.attach(ramp)}
