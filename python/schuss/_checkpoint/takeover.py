"""Finds the position and the peak rate of a built-in schedule, also in a run that had a torch scheduler."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from schuss import _engine
from schuss._checkpoint import options as _options
from schuss._checkpoint.state import Load
from schuss._step.driver import Group


def stage_of(groups: Sequence[Group]) -> Any:
    """The name that the schedule gives to this stage of a run, if any."""
    schedules = (group.get("schedule") for group in groups)
    return next((one["stage"] for one in schedules if isinstance(one, Mapping) and one.get("stage")), None)


class Clock:
    """How far the saved run has come. Where the checkpoint does not say, as far as its most updated
    parameter. A live `stage` that is not the saved one starts at 0."""

    def __init__(
        self, saved: Mapping[str, Any], live_progress: Group, loads: Sequence[Load], stage: Any
    ) -> None:
        first = saved["param_groups"][0]
        progress = first.get("progress", {})
        if not isinstance(progress, Mapping):
            raise ValueError(
                "'progress' in the state dict must be a dictionary. Remove it to start it afresh."
            )
        steps = max((load.step for load in loads), default=0)
        self.is_counted = any(load.is_counted for load in loads) or not (loads or "initial_lr" in first)
        # A 'progress' that is behind the parameters is not the saved run's in two cases. A partial load by
        # torch.distributed.checkpoint, which lists parameters by name, leaves the live one in the dict. And
        # a torch optimizer that has loaded our groups saves them again, with the one that they had then.
        updates = progress.get("updates")
        is_behind = isinstance(updates, int) and updates < steps and "format_version" not in saved
        saved_stage = stage_of(saved["param_groups"])
        is_behind &= not (stage or saved_stage)  # The parameters count the steps of earlier stages too.
        by_name = any(isinstance(key, str) for key in saved["state"])
        self.is_partial = is_behind and by_name and updates == live_progress.get("updates")
        is_stale = self.is_partial or (is_behind and not by_name and "format_version" in first)
        self.is_saved = updates is not None and not is_stale
        estimate = {"updates": steps, "attempts": steps}
        self.progress = {**progress, **estimate} if is_stale else {**estimate, **progress}
        self.starts_stage = bool(stage) and stage != saved_stage
        if self.starts_stage:
            self.progress |= dict.fromkeys(("updates", "attempts", "update_tokens", "attempt_tokens"), 0)

    def warnings(self, groups: Sequence[Group]) -> list[str]:
        schedules = [group[key] for group in groups for key in _options.SCHEDULES if group.get(key)]
        if self.is_saved or self.starts_stage or not schedules:
            return []
        if any(map(_counts_tokens, schedules)) and self.progress["updates"]:
            lacking, keys = "tokens", "{'updates': n, 'attempts': n, 'update_tokens': t, 'attempt_tokens': t}"
        elif not self.is_counted:
            lacking, keys = "steps", "{'updates': n, 'attempts': n}"
        else:
            return []
        return [
            f"The checkpoint does not count {lacking}, so the schedule starts again. To go on, set "
            f"state_dict['param_groups'][0]['progress'] = {keys} and load it again."
        ]


def _counts_tokens(schedule: Any) -> bool:
    return (
        isinstance(schedule, Mapping)
        and schedule.get("unit") == "tokens"
        and not schedule.get("tokens_per_step")
    )


def restore_peak(group: Group, live: Group, saved: Group, clock: Clock, rule: str) -> list[str]:
    """A built-in schedule multiplies 'lr', but a run without one has saved a rate that is scheduled already.
    Puts the peak into the merged `group`, and warns if the checkpoint does not show it."""
    has_scheduler = "initial_lr" in live  # which goes on from the saved rate
    if not live.get("schedule") or has_scheduler or (saved.get("schedule") is not None and clock.is_saved):
        return []
    if "initial_lr" in saved:
        if "lr" not in live.get("fixed_fields", ()):
            group["lr"] = _options.peak_rate(group)
        group |= {key: live[key] for key in _options.cycled(saved) if key in live}
        for key in _options.SCHEDULER_KEYS - live.keys():
            group.pop(key, None)
        return []
    rate, peak = _options.as_data(group["lr"]), _options.as_data(live["lr"])
    if rate == peak or rate is None or peak is None:
        return []
    if _is_on_schedule(
        rate, {"rule": live.get("rule", rule), "lr": peak, "schedule": live["schedule"]}, clock
    ):
        group["lr"] = live["lr"]
    elif clock.is_partial:  # which has not read 'initial_lr'
        group["lr"] = live["lr"]
        return [
            f"The checkpoint's lr={rate!r} may be a scheduled rate, so the schedule's peak stays {peak!r}."
        ]
    return []


def _is_on_schedule(rate: float, options: Group, clock: Clock) -> bool:
    """A loop that sets 'lr' by hand has saved the rate of its last step, or of its next."""
    updates = clock.progress["updates"]
    if _counts_tokens(options["schedule"]) or not isinstance(updates, int) or not 0 < updates < 2**53:
        return False
    scheduled = (
        _engine.scheduled_value(options, "lr", position, None) for position in (updates - 1, updates)
    )
    return any(math.isclose(rate, value or 0.0, rel_tol=1e-6) for value in scheduled)
