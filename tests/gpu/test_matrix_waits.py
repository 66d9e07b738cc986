"""The matrix rules over torch's own CUDA operators: how often a step waits, and replays of a captured one."""

import math

import pytest
import torch

import schuss
from conftest import EMULATED, needs_gpu, slow_if_emulated
from support import assert_same_bits, snapshot

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore:schuss skipped", "ignore:Synchronization debug")]

RAMP = {"shape": "linear", "start": 0.5, "end": 0.9, "length": 4}
SPEEDRUN = {"row_equilibrate": True, "renormalize": True, "beta2": 0.9, "beta2_schedule": RAMP}
RULES = [
    pytest.param("muon", {}, 0),
    pytest.param("normuon", {}, 0),
    pytest.param("dion", {"rank_fraction": 0.5}, 1, marks=slow_if_emulated),
    pytest.param(
        "shampoo", {"precondition_frequency": 2, "use_merge_dims": False}, 1, marks=slow_if_emulated
    ),
    pytest.param("dion2", {"momentum_schedule": RAMP}, 1, marks=slow_if_emulated),
    pytest.param("soap", {}, 1, marks=slow_if_emulated),
    pytest.param("galore_adamw", {"rank": 2}, 1, marks=slow_if_emulated),
    pytest.param("galore_adafactor", {"rank": 2}, 1, marks=slow_if_emulated),
]


def start(rule, **options):
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(shape).cuda()) for shape in [(6, 6), (8, 5), (6, 6)]]
    for param in params:
        param.grad = torch.randn(param.shape).cuda()
    optimizer = schuss.Optimizer(params, rule, max_grad_norm=1.0, **options)
    optimizer.step()
    return params, optimizer


@pytest.mark.parametrize(("rule", "options", "waits"), RULES, ids=[case.values[0] for case in RULES])
def test_a_step_without_a_refresh_waits_at_most_once_and_never_inside_torch(rule, options, waits):
    _, optimizer = start(rule, **options)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    if EMULATED:
        from emulated_gpu import counts

        optimizer.step()  # Shampoo refreshes here.
        before = counts()
        optimizer.step()
        assert (counts().waits, counts().device_waits) == (before.waits + waits, before.device_waits)


@pytest.mark.parametrize(("rule", "options"), [("muon", {}), ("muon", SPEEDRUN), ("normuon", {})])
def test_replays_equal_eager_steps_with_a_changing_learning_rate_and_a_skip(rule, options):
    found = []
    for captured in (False, True):
        lr = torch.tensor(0.01, device="cuda")
        params, optimizer = start(rule, lr=lr, capturable=True, **options)
        step = optimizer.step
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                optimizer.step()
            step = graph.replay
        for number in range(1, 4):
            lr.fill_(0.01 * number)
            for param in params:
                param.grad.copy_(torch.randn(param.shape) * (math.nan if number == 2 else 1))
            step()
        found.append(snapshot(optimizer))

    assert all(value.isfinite().all() for value in found[1].values())
    assert found[1]["0.step"] == 3
    assert_same_bits(*found)
