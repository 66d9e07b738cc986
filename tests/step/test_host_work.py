"""What a step costs the host, in counts, and what the optimizer holds on to between steps."""

import contextlib
import gc
import subprocess
import sys
import weakref
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import schuss
from support import give_gradients, random_parameters


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
    dist.destroy_process_group()


class Model(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weights = nn.ParameterList(random_parameters([(4,)] * count))
        self.weights[0].requires_grad_(False)

    def forward(self):
        return sum(p.sum() for p in self.weights)


def python_calls(work):
    events = []
    gc.disable()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
        gc.enable()
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize("sharded", [False, True])
def test_a_step_makes_no_python_call_per_parameter(sharded, one_rank):
    def calls(count):
        model = Model(count)
        if sharded:
            fully_shard(model, mesh=one_rank)
        opt = schuss.AdamW(list(model.parameters()), max_grad_norm=1.0)
        for _ in range(2):
            model().backward()
            counted = python_calls(opt.step)
            opt.zero_grad()
        return counted

    assert calls(3) == calls(40)


@pytest.mark.parametrize("offload", [False, True])
def test_a_gradient_hook_makes_as_many_calls_however_many_parameters_there_are(offload, one_rank):
    def calls(count):
        model = Model(count)
        opt = schuss.AdamW(model.parameters(), in_backward=True, offload=offload)
        for _ in range(2):
            counted = python_calls(model().backward)
            opt.step()
        return counted

    few, more, most = map(calls, (10, 20, 30))
    assert most - more == more - few


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"shard": True, "reduce_grads": True}], ids=str)
def test_no_gradient_or_state_is_held_between_steps(options, one_rank):
    params = [*random_parameters([(4, 4)]), nn.Parameter(torch.randn(4, 8)[:, ::2])]
    opt = schuss.AdamW(params, **options)
    give_gradients(params)
    opt.step()
    tensors = [weakref.ref(tensor) for p in params for tensor in (p.grad, *opt.state[p].values())]
    opt.zero_grad()
    opt.state = defaultdict(dict)
    assert [tensor() for tensor in tensors] == [None] * 8


@pytest.mark.parametrize("options", [{}, {"in_backward": True}, {"rule": "muon", "shard": True}], ids=str)
def test_an_optimizer_is_freed_even_after_an_error_in_a_step(options, one_rank):
    params = [nn.Parameter(torch.randn(4, 8)[:, ::2]), *random_parameters([(4, 4)])]
    opt = schuss.Optimizer(params, **options)
    for lr in (0.1, "fast"):
        opt.param_groups[0]["lr"] = lr
        with contextlib.suppress(ValueError):
            sum(p.sum() for p in params).backward()
            opt.step()
    held = [weakref.ref(thing) for thing in (opt, *params, *opt.state[params[1]].values())]
    del opt, params
    torch.ones((), requires_grad=True).backward()  # Until then, autograd keeps the rest of a failed pass.
    gc.collect()
    assert len(held) > 3
    assert not any(thing() is not None for thing in held)


ENGINE_ALONE = """
from schuss import _engine
opt = _engine.Engine("adamw")
"""
WITH_A_HOOK = """
import torch, schuss
p = torch.ones(3, requires_grad=True)
opt = schuss.AdamW([p])
p.register_post_accumulate_grad_hook(lambda _, opt=opt: opt.step())
p.sum().backward()
"""


@pytest.mark.parametrize(
    "start", [ENGINE_ALONE, pytest.param(WITH_A_HOOK, marks=pytest.mark.slow)], ids=["engine", "optimizer"]
)
def test_nothing_follows_a_traceback_whatever_keeps_the_optimizer_alive(start):
    program = f"""{start}
import threading
threading.Thread(target=lambda opt: threading.Event().wait(), args=[opt], daemon=True).start()
raise KeyError("the end")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.stderr.endswith("KeyError: 'the end'\n")
