"""The callbacks of OLMo-core's trainer that bear on the update."""

import itertools
import math
from typing import NamedTuple

from schuss.dialects import _harmless_keys
from schuss.dialects._context import Context
from schuss.dialects._section import Section

# The key by which each is known in a file that names no classes.
_KEY_OF_CLASS = {
    "SchedulerCallback": "scheduler",
    "GradClipperCallback": "max_grad_norm",
    "BatchSizeSchedulerCallback": "batch_sizes",
}


class Callbacks:
    """Those that are enabled, whatever they are called."""

    def __init__(self, trainer: Section) -> None:
        listed = trainer.section("callbacks")
        self._unread: list[tuple[str, Section]] = []
        for name in listed.data:
            callback = listed.section(name)
            by_key = (kind for kind, key in _KEY_OF_CLASS.items() if key in callback.data)
            kind = callback.text("_CLASS_", "").strip().rpartition(".")[2] or next(by_key, str(name))
            if callback.flag("enabled", True):
                self._unread.append((kind, callback))

    def find(self, class_name: str) -> Section:
        found = [callback for kind, callback in self._unread if kind == class_name]
        if len(found) > 1:
            found[0].fail(None, f"and '{found[1].name()}' are both a {class_name}. Keep one.")
        self._unread = [pair for pair in self._unread if pair[0] != class_name]
        return found[0] if found else Section({})

    def warn_of_unknown(self, context: Context) -> None:
        harmless = _harmless_keys.OLMO_CORE_CALLBACKS.split()
        context.warn_of_names(
            [
                callback.name()
                for kind, callback in self._unread
                if kind.lower().replace("_", "").removesuffix("callback") not in harmless
            ]
        )


class BatchPhase(NamedTuple):
    """A batch size, and how far the run has come when it takes effect."""

    steps: int
    tokens: int
    size: int

    def after(self, steps: int) -> "BatchPhase":
        return BatchPhase(self.steps + steps, self.tokens + steps * self.size, self.size)


def batch_size(config: Section) -> int:
    return int(config.section("data_loader").count("global_batch_size", low=1))


def batch_phases(callback: Section, config: Section) -> list[BatchPhase]:
    """What a BatchSizeSchedulerCallback does. A larger size waits until the tokens so far are a multiple."""
    sizes = callback.each("batch_sizes", lambda items, i: items.count(i, low=1), [])
    events = callback.sections("schedule", [])
    callback.pass_over("_CLASS_", "enabled")
    callback.check_all_read()
    starts = [event.count("value") for event in events]
    units = {event.choice("unit", ("steps", "tokens")) for event in events}
    if len(starts) != len(sizes) or len(units) > 1 or starts != sorted({0, *starts} if starts else ()):
        callback.fail("schedule", "must rise from 0 in one unit, with a point for each of 'batch_sizes'.")
    if not sizes:
        return []

    def steps_until(start: int, now: BatchPhase) -> int:
        return max(start - now.steps if "steps" in units else math.ceil((start - now.tokens) / now.size), 0)

    phases = [BatchPhase(0, 0, sizes[0])]
    for size, (start, following) in zip(sizes[1:], itertools.pairwise([*starts[1:], None]), strict=True):
        assert start is not None
        now = phases[-1].after(steps_until(start, phases[-1]))
        if max(size, now.size) % min(size, now.size):
            callback.fail("batch_sizes", f"goes from {now.size} to {size}, which is no whole factor.")
        now = now.after(-now.tokens % size // now.size)
        if following is None or steps_until(following, now):  # Otherwise the next size is due already.
            phases.append(now._replace(size=size))
    return phases
