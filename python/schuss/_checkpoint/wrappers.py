"""Goes on from state that a wrapper has loaded by torch's own code, and then shared with the optimizer."""

from collections.abc import Mapping

from schuss import _engine
from schuss._checkpoint.takeover import stage_of
from schuss._step.driver import Group, State


def estimated_clock(state: State) -> dict[str, int]:
    """That of a run which has come as far as its most updated parameter."""
    steps = max((int(each.get("step", 0)) for each in state.values() if isinstance(each, Mapping)), default=0)
    return {"updates": steps, "attempts": steps}


def restore_clock(engine: _engine.Engine, groups: list[Group], state: State) -> None:
    """Such a state dict lacks the progress."""
    clock, progress = estimated_clock(state), engine.progress(groups)
    if (
        not clock["updates"]
        or progress.get("attempts")
        or any(any(own.values()) for own in progress["groups"])
    ):
        return
    if any(progress["groups"]) or stage_of(groups):
        raise ValueError(
            "the optimizer's state was loaded without its load_state_dict(), so the run's counts are lost. "
            "Have the wrapper call the optimizer's own state_dict() and load_state_dict()."
        )
    engine.restore(groups, progress | clock)
