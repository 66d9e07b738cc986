"""Very many steps, and very many elements."""

import contextlib
import ctypes
import gc

import psutil
import pytest
import torch
from capped import capped
from subjects import every_subject

import schuss
from pointwise_rules import advance, parameters, set_gradients
from support import parameters_of


def resident_bytes():
    gc.collect()
    with contextlib.suppress(AttributeError):  # Otherwise a leak could hide in what glibc has kept.
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def assert_flat(work, times):
    """The smallest leak, one block of 32 bytes each time, would be four times the bound."""

    def growth():
        sizes = []
        for count in (1000, times):
            for _ in range(count):
                work()
            sizes.append(resident_bytes())
        return sizes[1] - sizes[0]

    assert capped(growth, seconds=600) < 8 * times


def small(make, **options):
    params = parameters(shapes=[(3, 8), (5, 2)], dtype=torch.bfloat16)
    set_gradients(params, 0)
    return make(params, schedule={"name": "inverse_sqrt", "warmup_steps": 10}, **options)


@pytest.mark.parametrize("steps", [10_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_many_steps_keep_memory_flat(steps):
    assert_flat(small(schuss.AdamW, max_grad_norm=1.0, metrics_every=2, skip_sigma=6).step, steps)


@pytest.mark.slow
@every_subject
def test_memory_stays_flat_under_every_rule_with_metrics_and_a_changing_rate(rule):
    def work():
        opt.param_groups[0]["weight_decay"] *= 0.9999
        advance(opt)
        opt.metrics()

    opt = small(rule.make, max_grad_norm_ratio=1.5, metrics_every=1)
    assert_flat(work, 10_000)


@pytest.mark.slow
def test_memory_stays_flat_with_copies_hooks_loads_and_errors():
    def work():
        sum(p.sum() for p in parameters_of(opt)).backward()
        opt.step()
        opt.load_state_dict(opt.state_dict())
        with contextlib.suppress(ValueError):
            opt.step(loss=1.0)

    opt = small(schuss.AdamW, in_backward=True)
    strided = parameters_of(opt)[0]
    strided.data, strided.grad = strided.data[:, ::2], None
    assert_flat(work, 10_000)


@pytest.mark.slow
def test_a_tensor_past_2_to_the_31_is_updated_to_its_last_element():
    size, piece = 2**31 + 1031, 2**24
    if psutil.virtual_memory().available < 6.5 * size:
        pytest.skip("this needs 14 GB of free memory")
    torch.set_num_threads(2)
    weight = torch.full((size,), 8, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    marks = {2**31 - 1: 2, 2**31: 3, size - 1: 4}
    for position, value in marks.items():
        weight.grad[position] = value
    # The smaller part of the rate shows only in the remainder, where a unit is 2^-21.
    opt = schuss.SGD([weight], lr=1 + 2**-12, skip_nonfinite=True)

    opt.step()

    remainder = opt.state[weight]["weight_remainder"]
    for position, value in marks.items():
        assert (weight[position], remainder[position]) == (8 - value, -512 * value * (2 if value == 4 else 1))
        weight[position], remainder[position] = 7, -512
    assert all(part.eq(7).all() for part in weight.split(piece))
    assert all(part.eq(-512).all() for part in remainder.split(piece))
    squares = size + sum(value**2 - 1 for value in marks.values())
    assert opt.metrics()["total_grad_norm"] ** 2 == pytest.approx(squares, abs=0.01)

    weight.grad[-1] = torch.nan
    with pytest.warns(RuntimeWarning, match="not finite"):
        opt.step()
    assert weight[0] == 7
