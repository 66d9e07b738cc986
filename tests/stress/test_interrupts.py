"""Ctrl-C, pressed at one line after another of what changes an optimizer."""

import copy
import gc
import inspect
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import schuss
from pointwise_rules import parameters, run, set_gradients
from support import assert_same_bits, parameters_of, snapshot

PACKAGE = os.path.dirname(schuss.__file__)
SCHEDULE = {"name": "linear", "total_steps": 100_000}

pytestmark = pytest.mark.usefixtures("ctrl_c")


def trained(device, cls=schuss.AdamW, steps=1, **options):
    """One of its parameters has gaps, so it is updated in a copy that has to be written back."""
    params = parameters(device, [(3, 4), (5,)], torch.bfloat16)
    params[0].data = params[0].data[:, ::2]
    opt = cls([{"params": [p]} for p in params], lr=0.1, schedule=SCHEDULE, **options)
    opt.train()
    run(opt, range(steps))
    set_gradients(params, steps)
    return opt


def condition(opt):
    """Everything that a checkpoint would hold, in a form that == compares."""
    tensors = {key: value.tolist() for key, value in snapshot(opt).items()}
    return tensors, copy.deepcopy(opt.state_dict()["param_groups"])


def interrupted(action, line):
    """Presses Ctrl-C at the `line`-th distinct line of schuss that `action` runs. False if there is none."""
    seen = set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE) or len(seen) > line:
            return None
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # Python drops what one raises as it is freed.
            return None
        seen.add((frame.f_code, frame.f_lineno, event))
        if len(seen) > line:
            signal.raise_signal(signal.SIGINT)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
        torch.set_grad_enabled(True)
    assert len(seen) <= line, "the interrupt was lost"
    return False


@pytest.fixture(params=[5, pytest.param(1, marks=pytest.mark.slow)], ids=["every fifth line", "every line"])
def lines(request):
    return itertools.count(0, request.param)


def assert_whole_or_not_begun(make, action, lines):
    opt = make()
    before = condition(opt)
    action(opt)
    after = condition(opt)
    outcomes = set()
    for line in lines:
        opt = make()
        if not interrupted(lambda opt=opt: action(opt), line):
            break
        outcome = condition(opt)
        assert outcome in (before, after), f"torn at line {line}"
        outcomes.add(outcome == after)
        if outcome == before:
            action(opt)
            assert condition(opt) == after
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    ("options", "action"),
    [
        ({"steps": 0}, lambda opt: opt.step()),
        ({"max_grad_norm": 1.0, "offload": True}, lambda opt: opt.step()),
        ({"cls": schuss.SophiaG}, lambda opt: opt.step(bs=7)),
        ({"cls": schuss.SophiaG}, lambda opt: opt.update_hessian()),
        ({"cls": schuss.AdamWScheduleFree, "steps": 3}, lambda opt: opt.eval()),
        ({"cls": schuss.Soap, "steps": 2, "precondition_frequency": 2}, lambda opt: opt.step()),
        ({}, lambda opt: opt.add_param_group({"params": parameters(shapes=[(2,)]), "rule": "sgd"})),
    ],
    ids=[
        "first step",
        "later step",
        "step with bs",
        "update_hessian",
        "eval",
        "matrix rule",
        "add_param_group",
    ],
)
def test_ctrl_c_leaves_a_call_whole_or_not_begun(options, action, device, lines):
    assert_whole_or_not_begun(lambda: trained(device, **options), action, lines)


def test_ctrl_c_leaves_a_load_whole_or_not_begun(device, lines):
    saved = trained(device, steps=3, eps=0.01).state_dict()
    assert_whole_or_not_begun(lambda: trained(device), lambda opt: opt.load_state_dict(saved), lines)


def test_after_ctrl_c_in_backward_each_parameter_is_whole_and_step_ends_the_step(lines):
    def train(opt):
        sum(p.sum() for p in parameters_of(opt)).backward()
        reached.append("step")
        opt.step()

    def make():
        opt = trained("cpu", in_backward=True)
        opt.zero_grad()
        return opt

    reached = []
    before = snapshot(make())
    train(expected := make())
    after = snapshot(expected)
    for line in lines:
        opt, reached = make(), []
        if not interrupted(lambda opt=opt: train(opt), line):
            break
        assert opt.state_dict()["param_groups"][0]["progress"]["updates"] in (1, 2)
        if not reached:
            opt.zero_grad()
            opt.step()
            assert opt.state_dict()["param_groups"][0]["progress"]["updates"] == 2
        now = snapshot(opt)
        for number in "01":
            keys = [key for key in now if key.startswith(number)]
            whole = after if now[f"{number}.step"] == 2 else before
            assert_same_bits({key: now[key] for key in keys}, {key: whole[key] for key in keys})
    assert line > 50


def test_ctrl_c_from_outside_never_tears_a_step():
    def make():
        params = parameters(shapes=[(200_000,), (300, 8)])
        params[1].data = params[1].data[:, ::2]
        set_gradients(params, 0)
        return schuss.AdamW(params, max_grad_norm=1.0, schedule=SCHEDULE)

    def train(timer):
        timer.start()
        for _ in range(10_000):
            opt.step()

    opt, twin = make(), make()
    opt.step()
    gc.collect()  # Python drops an interrupt that lands in a finalizer.
    torch.set_num_threads(2)
    for attempt in range(20):
        timer = threading.Timer(attempt * 2e-4, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            train(timer)
    torch.set_num_threads(1)
    for _ in range(opt.state_dict()["param_groups"][0]["progress"]["updates"]):
        twin.step()
    assert_same_bits(snapshot(opt), snapshot(twin))


def test_a_handler_of_ctrl_c_may_save_the_optimizer(monkeypatch):
    opt, saved = trained("cpu"), []
    signal.signal(signal.SIGINT, lambda *_: saved.append(condition(opt)))
    monkeypatch.setattr(
        torch.autograd.graph, "increment_version", lambda _: signal.raise_signal(signal.SIGINT)
    )
    opt.step()
    monkeypatch.undo()
    assert saved == [condition(trained("cpu", steps=2))]


def test_neither_a_closure_nor_a_call_in_another_thread_puts_ctrl_c_off():
    opt = trained("cpu")
    before = condition(opt)
    with pytest.raises(KeyboardInterrupt):
        opt.step(lambda: signal.raise_signal(signal.SIGINT))
    assert condition(opt) == before

    inside, go_on = threading.Event(), threading.Event()

    def waiting():
        inside.set()
        go_on.wait(60)
        yield torch.ones(1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(opt.add_param_group, {"params": waiting()})
        inside.wait(60)
        try:
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        finally:
            go_on.set()
