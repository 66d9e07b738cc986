"""DeepSpeed's own schedulers."""

from schuss._recipe import rule_defaults
from schuss.dialects._context import Context
from schuss.dialects._schedules import Schedule, power_law, ratio, sequence, shape, shifted
from schuss.dialects._section import Options, Section

_OWN = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "LRRangeTest", "OneCycle")


def rate_and_schedule(scheduler: Section, rule: Options, context: Context) -> Options:
    """The peak rate, which most of these schedulers state themselves, and the schedule."""
    try:
        name = scheduler.choice("type", _OWN)
    except ValueError as error:
        raise ValueError(
            f"{error} For one of torch's, remove 'scheduler' and attach it to the optimizer."
        ) from None
    params = scheduler.section("params")
    total = context.total_steps()
    betas: Options = {}
    if name == "LRRangeTest":
        lr, schedule = _range_test(params, context)
    elif name == "OneCycle":
        lr, schedule = _one_cycle(params, context)
        betas = _cycled_betas(params, rule["rule"])
        context.warn_of_keywords(params, None, "give the cycle its own length", "total_steps")
    else:
        lr, schedule = _warmup_family(name, params, rule.get("lr"), total, context)
    params.refuse_if(
        "last_batch_iteration", params.number("last_batch_iteration", -1, low=-1) != -1, "a late start"
    )
    params.check_all_read()
    context.warn_of_unread(scheduler)
    return {"lr": lr, "schedule": schedule, "fixed_fields": ["lr"], **betas}


def _warmup_family(
    name: str, params: Section, lr: float | None, total: int | None, context: Context
) -> tuple[float, Schedule]:
    """These count from the second update, and the first uses their lowest rate."""
    has_default = name == "WarmupDecayLR" and "warmup_max_lr" not in params.data
    if name != "WarmupCosineLR" and ("warmup_max_lr" in params or has_default):
        lr = context.lr(params.number("warmup_max_lr", 1e-3))
    if lr is None:
        params.fail(None, "has no peak rate, and there is no 'optimizer'. Pass lr.")
    warmup = max(2, context.warmup(params.count("warmup_num_steps", 1000)))
    if name == "WarmupCosineLR":
        first, start = 0.0, params.number("warmup_min_ratio", 0.0)
    else:
        first = start = ratio(params.number("warmup_min_lr", 0.0), lr)
    is_log = params.choice("warmup_type", ("log", "linear"), "log") == "log"
    rise = shape("log", start, 1, warmup - 1) if is_log else shape("linear", start, 1, warmup)
    if name == "WarmupLR":
        return lr, sequence([first, rise], [1])

    params.pass_over("total_num_steps")
    length = (total or params.count("total_num_steps", low=1)) - warmup
    if name == "WarmupDecayLR":
        fall = shape("linear", 1, start, length)
    else:
        fall = shape("cosine", 1, params.number("cos_min_ratio", 1e-4), max(length, 1), offset=1)
    return lr, sequence([first, rise, fall], [1, warmup + 1])


def _range_test(params: Section, context: Context) -> tuple[float, Schedule]:
    size = params.count("lr_range_test_step_size", 2000, low=1)
    stair = {"stair": size} if params.flag("lr_range_test_staircase") else {}
    rise = shape("linear", 1, 1 + params.number("lr_range_test_step_rate", 1.0), size, hold=False, **stair)
    return context.lr(params.number("lr_range_test_min_lr", 1e-3)), rise


def _one_cycle(params: Section, context: Context) -> tuple[float, Schedule]:
    lr = context.lr(params.number("cycle_max_lr"))
    low = ratio(params.number("cycle_min_lr"), lr)
    rate, size = params.number("decay_lr_rate", 0.0), params.number("decay_step_size", 0)
    return lr, _cycle(params, low, 1, power_law(size / rate, -1, low) if rate and size else low)


def _cycled_betas(params: Section, rule: str) -> Options:
    """The first update has the lowest momentum, and the second beta is 0.99 whatever the optimizer says."""
    if not params.flag("cycle_momentum", True) or "betas" not in rule_defaults(rule):
        params.pass_over("cycle_min_mom", "cycle_max_mom", "decay_mom_rate")
        return {}
    low, high = params.number("cycle_min_mom", 0.8), params.number("cycle_max_mom", 0.9)
    grows = bool(params.number("decay_mom_rate", 0.0) and params.number("decay_step_size", 0))
    params.refuse_if("decay_mom_rate", grows, "a momentum that grows past 1")
    momentum = sequence([low, shifted(_cycle(params, high, low, high), 1)], [1])
    return {"momentum_schedule": momentum, "beta2_schedule": 0.99}


def _cycle(params: Section, start: float, turn: float, after: Schedule | float) -> Schedule:
    up = params.count("cycle_first_step_size", 2000, low=1)
    down = params.count("cycle_second_step_size") if "cycle_second_step_size" in params else up
    up_stairs = params.count("cycle_first_stair_count", 0)
    down_stairs = (
        params.count("cycle_second_stair_count") if "cycle_second_stair_count" in params else up_stairs
    )
    out = _half_cycle(start, turn, up, up_stairs, is_first=True)
    return sequence(
        [out, _half_cycle(start, turn, down, down_stairs, is_first=False), after], [up, up + down]
    )


def _half_cycle(start: float, turn: float, length: int, stairs: int, is_first: bool) -> Schedule:
    if not stairs or not length:
        return shape("linear", start, turn, length) if is_first else shape("linear", turn, start, length)
    # Positions are multiplied by the number of stairs, so that each edge is an exact whole number.
    top = length * stairs
    position = shape("linear", 0, stairs, 1) if is_first else shape("linear", top, top - stairs, 1)
    return {"compose": [shape("linear", start, turn, top, stair=length), position | {"hold": False}]}
