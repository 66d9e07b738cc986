"""A damaged state dict loads and trains on, or is refused with a ValueError that leaves all as it was."""

import copy
import functools
import random
import warnings

import pytest
import torch
from capped import capped
from mutations import mutate, places
from subjects import every_subject, shapes_for

from pointwise_rules import parameters, run
from schuss import _engine
from support import assert_same_bits, snapshot

SETUPS = [
    (torch.float32, {}),
    (torch.bfloat16, {"state_dtype": "int8", "max_grad_norm_ratio": 2.0, "skip_sigma": 6}),
    (torch.float16, {"state_dtype": "bf16", "loss_scale": "dynamic", "schedule": 0.5}),
]
# Keys that only other packages, or other formats, save.
FOREIGN = [
    *("state1", "state2", "qmap1", "absmax1", "__bnb_optimizer_quant_state__", "variance", "row_var", "RMS"),
    *("trust_clip", "always_adapt", "beta2_decay", "d", "k", "step", "initial_lr", "master_weight", "rule"),
    *("weight_remainder", "exp_avg_scale", "param_names", "progress", "format_version", "fixed_fields"),
]
SPOILERS = [
    *(lambda t, dtype=dtype: t.to(dtype) for dtype in (torch.bool, torch.uint8, torch.int16, torch.int64)),
    *(lambda t, dtype=dtype: t.to(dtype) for dtype in (torch.half, torch.double, torch.complex64)),
    lambda t: t.to(torch.float8_e4m3fn),
    lambda t: t.to("meta"),
    lambda t: t.to_sparse(),
    lambda t: t.flatten()[1:],
    lambda t: t[None],
    lambda t: t.new_ones(()).expand(t.shape),
    lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    lambda t: t.float().requires_grad_(),
    lambda t: torch.full_like(t, torch.nan if t.is_floating_point() else torch.iinfo(t.dtype).max),
    lambda t: -t,
    lambda t: t.float().numpy(),
]


def trained(rule, dtype, options, named, steps):
    params = parameters(shapes=[(16, 260), *shapes_for(rule)[1:]], dtype=dtype)
    params = [(f"p{number}", p) if named else p for number, p in enumerate(params)]
    return run(rule.make([{"params": params[:2]}, {"params": params[2:]}], **options), steps)


def damage(saved, rng, words):
    tensors = [(holder, key) for holder, key in places(saved) if isinstance(holder[key], torch.Tensor)]
    if tensors and rng.random() < 0.4:
        holder, key = rng.choice(tensors)
        holder[key] = rng.choice(SPOILERS)(holder[key])
    # Keys of the state dict itself are few, and would hardly ever be hit among the others.
    part = saved if rng.random() < 0.7 else rng.choice([saved["state"], saved["param_groups"]])
    for _ in range(rng.choice([0, 1, 1, 3])):
        mutate(part, rng, words, [torch.ones(()), torch.ones(3), torch.ones(0), (0.5, 0.5), b"x", {2}])


def loads(opt, saved):
    before, groups = snapshot(opt), repr(opt.state_dict()["param_groups"])
    try:
        opt.load_state_dict(saved)
    except ValueError:
        assert_same_bits(snapshot(opt), before)
        assert repr(opt.state_dict()["param_groups"]) == groups
        return False
    opt.train()
    opt.load_state_dict(run(opt, [0]).state_dict())
    opt.full_state_dict()
    opt.plain_state_dict()
    return True


def cases(rule, seeds):
    words = [*FOREIGN, *_engine.rule_defaults(rule.name), *_engine.engine_defaults()]

    @functools.cache
    def intact(setup, named):
        return trained(rule, *SETUPS[setup], named, [1]).state_dict()

    for seed in seeds:
        rng = random.Random(f"{rule} {seed}")
        setup, named = rng.randrange(len(SETUPS)), rng.random() < 0.5
        (dtype, options), saved = SETUPS[setup], copy.deepcopy(intact(setup, named))
        damage(saved, rng, words)
        yield seed, trained(rule, dtype, rng.choice([options, options, {}]), named, [2]), saved


def outcomes(rule, seeds):
    warnings.simplefilter("ignore")
    found = set()
    for seed, opt, saved in cases(rule, seeds):
        try:
            found.add(loads(opt, saved))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    return found


@every_subject
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 300), marks=pytest.mark.slow)], ids=str)
def test_a_damaged_state_dict_loads_or_changes_nothing(rule, seeds):
    assert capped(outcomes, rule, seeds) == {True, False}
