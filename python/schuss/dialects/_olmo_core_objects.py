"""OLMo-core's config objects, as the dictionaries that it would save. OLMo-core itself is never imported."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from schuss.dialects._context import Context
from schuss.dialects._sampled import sampled
from schuss.dialects._schedules import Clock, Schedule, ratio
from schuss.dialects._section import Section


@runtime_checkable
class ConfigObject(Protocol):
    def as_config_dict(self) -> dict[str, Any]: ...


def as_document(source: Any) -> Any:
    """`source` is an experiment, a train module or an optimizer, or a dictionary that holds such objects."""
    # Not any Mapping, since OmegaConf would resolve each value.
    if isinstance(source, dict) and any(isinstance(value, ConfigObject) for value in source.values()):
        return _plain(source)
    if not isinstance(source, ConfigObject):
        return source
    is_train_module = hasattr(source, "optim") and hasattr(source, "rank_microbatch_size")
    return _plain({"train_module": source} if is_train_module else source)


def _plain(value: Any) -> Any:
    if _has_own_code(value):
        return {key: _plain(getattr(value, key)) for key in ("units", "lr_field", "initial_lr_field")} | {
            "function": value
        }
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        # Only for Muon's adjustment does None differ from a key that is left out.
        stated = {k: v for k, v in fields.items() if k[0] != "_" and (v is not None or k == "adjust_lr")}
        return _plain({**stated, "_CLASS_": f"{type(value).__module__}.{type(value).__name__}"})
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.value if isinstance(value, enum.Enum) else value


def _has_own_code(value: Any) -> bool:
    """Whether it is a scheduler that OLMo-core does not have, or a sequence with one in it."""
    return hasattr(value, "get_lr") and (
        not type(value).__module__.startswith("olmo_core.")
        or any(map(_has_own_code, getattr(value, "schedulers", ())))
    )


def is_function(scheduler: Section) -> bool:
    """No file can give one."""
    return hasattr(scheduler.data.get("function"), "get_lr")


def function_schedule(scheduler: Section, lr: float, total: int, clock: Clock, context: Context) -> Schedule:
    own = scheduler.get("function")
    context.warn_of_keywords(scheduler, None, "is a class of your own", "warmup_steps")
    try:
        if not type(own).set_lr.__module__.startswith("olmo_core."):
            raise ValueError("has its own set_lr, so it may depend on more than the step.")
        return sampled(lambda position: ratio(float(own.get_lr(lr, position, total)), lr), clock, total)
    except ValueError as error:
        scheduler.fail(None, f"{error} Leave it to the train module, beside schuss.olmo_core.SchussConfig.")
