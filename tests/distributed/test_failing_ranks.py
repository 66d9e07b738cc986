"""A rank dies, hangs or raises at a random moment of a run that saves. Functions with an underscore run on
every rank."""

import itertools
import os
import random
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import schuss
from ranks import everything, on_ranks, started_ranks
from schuss._distributed import buckets, overlap
from schuss._tools.demo.model import GPT
from support import assert_same_bits

WORLD = 3
TIMEOUT = timedelta(seconds=2)
STEPS_PER_SAVE = 4


def start(mode):
    overlap.SMALLEST_BUCKET_BYTES = 64
    model = GPT(width=8, layers=1, heads=2)
    return model, schuss.AdamW(model.named_parameters(), max_grad_norm=1.0, reduce_grads=mode)


def iterate(model, opt, step):
    generator = torch.Generator().manual_seed(WORLD * step + dist.get_rank())
    model(torch.randint(256, (2, 9), generator=generator)).backward()
    opt.step()
    opt.zero_grad()


def arm(fault, model, rng):
    """The fault comes within about two periods between saves, however fast this machine is."""
    calls, moment = itertools.count(), rng.randrange(2 * STEPS_PER_SAVE)
    if fault == "raises":
        rng.choice(list(model.parameters())).register_hook(lambda grad: grad + 0 / (next(calls) - moment))
        return
    number = signal.SIGKILL if fault == "dies" else signal.SIGSTOP
    timer = threading.Timer(rng.uniform(0, 0.2), os.kill, (os.getpid(), number))
    model.register_forward_hook(lambda *_: timer.start() if next(calls) == moment else None)


def _train_until_it_fails(folder, mode, fault, victim, seed):
    model, opt = start(mode)
    for step in itertools.count():
        iterate(model, opt, step)
        if step % STEPS_PER_SAVE == 0:
            schuss.save_checkpoint(folder, model, opt, {"step": step}, keep=1)
            (folder / f"saved-{step}").touch()
        if step == 0:
            dist.distributed_c10d._set_pg_timeout(TIMEOUT)
            if dist.get_rank() == victim:
                arm(fault, model, random.Random(seed))


def _resume(folder, mode):
    model, opt = start(mode)
    last = schuss.load_checkpoint(folder, model, opt)["step"]
    assert last >= max(int(file.name.removeprefix("saved-")) for file in folder.glob("saved-*"))
    iterate(model, opt, last + 1)
    schuss.save_checkpoint(folder, model, opt)

    undisturbed = start(True)
    for step in range(last + 2):
        iterate(*undisturbed, step)
    assert_same_bits(everything(opt), everything(undisturbed[1]))


FAULTS = ("dies", "hangs", "raises")


@pytest.mark.parametrize(
    ("fault", "seed"),
    [
        *zip(FAULTS, itertools.count()),
        *(pytest.param(FAULTS[max(0, seed % 5 - 2)], seed, marks=pytest.mark.slow) for seed in range(3, 13)),
    ],
)
def test_the_others_get_an_error_and_the_last_checkpoint_resumes(fault, seed, tmp_path):
    mode, victim = ("overlap", "overlap_and_free")[seed % 2], seed % WORLD
    with started_ranks(WORLD, _train_until_it_fails, tmp_path, mode, fault, victim, seed) as pipes:
        for pipe in pipes[:victim] + pipes[victim + 1 :]:
            assert pipe.poll(60), "a rank hangs"
            error = pipe.recv()
            assert re.search(r"RuntimeError: .*(gloo|timeout caused pair closure)", error), error
    on_ranks(WORLD, _resume, tmp_path, mode)


def _add_and_pause(in_flight, receive, add=buckets.InFlight.add):
    """Of two collectives that time out together, gloo may report a closed connection for the first."""
    add(in_flight, receive)
    time.sleep(0.1)


def _step_after_a_failure():
    model, opt = start("overlap_and_free")
    iterate(model, opt, 0)
    weights = {name: p.detach().clone() for name, p in model.named_parameters()}
    group = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
    if dist.get_rank() == 0:
        buckets.InFlight.add = _add_and_pause
        with pytest.raises(RuntimeError, match="Timed out"):
            iterate(model, opt, 1)
        with pytest.raises(RuntimeError, match=r"has failed.*last checkpoint"):
            opt.step()
        assert_same_bits(dict(model.named_parameters()), weights)
    dist.barrier(group)
    dist.barrier = lambda: None  # The default group is beyond use.


def test_a_step_after_a_failed_reduction_is_refused():
    on_ranks(2, _step_after_a_failure)
