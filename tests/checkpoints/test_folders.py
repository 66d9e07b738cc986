"""save_checkpoint's folders give back all that was saved, or raise before anything is written."""

import errno
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from runs import layer, train
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import TensorProperties

import schuss
from ranks import everything, on_ranks, run, take_steps
from saving import WithExtraState
from support import assert_same_bits, snapshot

DATA = "__0_0.distcp"


def trained(steps, model=None):
    model = layer() if model is None else model
    return model, train(schuss.AdamW(model.parameters()), range(steps))


def flip(file, rng):
    data = bytearray(file.read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    file.write_bytes(data)


def zero(file, rng):
    data = bytearray(file.read_bytes())
    at = rng.randrange(len(data) // 2)
    data[at : at + 4096] = bytes(len(data[at : at + 4096]))
    file.write_bytes(data)


def truncate(file, rng):
    os.truncate(file, rng.randrange(file.stat().st_size))


def remove(file, _):
    file.unlink()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, damage) for name in (DATA, ".metadata") for damage in (flip, zero, truncate, remove)),
        *(("checksums.json", damage) for damage in (zero, truncate)),
    ],
)
def test_damage_is_found_before_anything_is_written_and_the_last_good_save_is_named(name, damage, tmp_path):
    good, *later = (schuss.save_checkpoint(tmp_path, *trained(steps), keep=3) for steps in (1, 2, 3))
    for seed, path in enumerate(later):
        damage(path / name, random.Random(seed))
    model, opt = trained(4)
    before = snapshot(opt)

    for folder in (tmp_path, later[0]):
        with pytest.raises(ValueError, match=f"is damaged: .*{name}.* intact save is {good}:"):
            schuss.load_checkpoint(folder, model, opt, missing_ok=True)
        assert_same_bits(snapshot(opt), before)

    schuss.load_checkpoint(good, model, opt)
    assert_same_bits(snapshot(opt), snapshot(trained(1)[1]))


@pytest.mark.parametrize("damage", [flip, zero, truncate])
def test_a_save_without_checksums_loads_what_was_saved_or_nothing(damage, tmp_path):
    saver = trained(1)
    original = schuss.save_checkpoint(tmp_path, *saver)
    (original / "checksums.json").unlink()  # as in format 1
    refusals = 0
    for seed in range(5):
        path = Path(shutil.copytree(original, tmp_path / str(seed)))
        damage(path / DATA, random.Random(seed))
        model, opt = trained(2)
        expected = snapshot(opt)
        try:
            schuss.load_checkpoint(path, model, opt)
            expected = snapshot(saver[1])
        except ValueError:
            refusals += 1
        assert_same_bits(snapshot(opt), expected)
    assert refusals >= 3


def full_disk(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_failed_save_leaves_only_the_saves_before_it(tmp_path):
    model, opt = trained(1)
    first = schuss.save_checkpoint(tmp_path, model, opt)
    with pytest.raises(CheckpointException, match="pickle"):
        schuss.save_checkpoint(tmp_path, model, opt, {"unsavable": lambda: None}, keep=1)
    for successes in range(3):  # the data, the metadata, the checksums
        failure = [*[None] * successes, OSError(errno.ENOSPC, "No space left")]
        with mock.patch("os.fsync", side_effect=failure), pytest.raises(BaseException, match="No space left"):
            schuss.save_checkpoint(tmp_path, model, opt, keep=1)
        assert list(tmp_path.iterdir()) == [first]


def assert_same_object(actual, expected):
    assert repr(actual) == repr(expected)


OBJECTS = [
    *(7, "text", {}, [], (1, torch.ones(2)), torch.arange(5), [1, [2, torch.ones(2)]]),
    {"seen": 3, 4: [torch.zeros(1), {}], "a.b": {"c": None}},
]


@pytest.mark.parametrize("saved", [None, *OBJECTS], ids=repr)
@pytest.mark.parametrize("live", [None, {"other": torch.ones(3)}, torch.zeros(2)], ids=repr)
def test_a_modules_extra_state_comes_back_whatever_it_held_before(saved, live, tmp_path):
    schuss.save_checkpoint(tmp_path, *trained(1, torch.nn.Sequential(WithExtraState(saved))))
    model = torch.nn.Sequential(WithExtraState(live))
    schuss.load_checkpoint(tmp_path, *trained(0, torch.compile(model, backend="eager")))
    assert_same_object(model[0].extra, saved)


def test_extra_state_on_one_side_only_is_refused(tmp_path):
    models = [WithExtraState({"seen": 3}), torch.nn.Linear(2, 2)]
    for saver, loader in (models, models[::-1]):
        schuss.save_checkpoint(tmp_path, *trained(1, saver))
        with pytest.raises(ValueError, match=r'"_extra_state" is .*missing'):
            schuss.load_checkpoint(tmp_path, *trained(0, loader))


def test_a_users_own_entries_in_the_state_come_back(tmp_path):
    model, opt = trained(1)
    own = {f"own {number}": value for number, value in enumerate(OBJECTS)} | {5: [1.5]}
    opt.state[model.weight] |= own
    schuss.save_checkpoint(tmp_path, model, opt)
    model, opt = trained(0)
    schuss.load_checkpoint(tmp_path, model, opt)
    assert_same_object({key: opt.state[model.weight][key] for key in own}, own)


def _fail_on_one_rank(folder):
    model, opt = run("fsdp")
    take_steps(opt, [0])
    p = model.tokens.weight
    opt.state[p]["history"] = {"weights": [p.detach().clone()], "count": 1}
    good = schuss.save_checkpoint(folder, model, opt)
    other, loader = run("fsdp")
    schuss.load_checkpoint(folder, other, loader)
    history = loader.state[other.tokens.weight]["history"]
    assert (history["count"], history["weights"][0].placements) == (1, p.placements)
    assert_same_bits(history["weights"][0].full_tensor(), p.full_tensor())
    del opt.state[p]["history"]

    take_steps(opt, [1])
    fsync = full_disk if dist.get_rank() == 1 else os.fsync
    with mock.patch("os.fsync", fsync), pytest.raises(CheckpointException, match="No space left"):
        schuss.save_checkpoint(folder, model, opt, keep=1)
    assert list(folder.iterdir()) == [good]

    path = schuss.save_checkpoint(folder, model, opt)
    if dist.get_rank() == 0:
        flip(path / "__1_0.distcp", random.Random(0))
    dist.barrier()
    take_steps(opt, [2])
    before = everything(opt)
    with pytest.raises(ValueError, match=f"__1_0.distcp has .* intact save is {good}:"):
        schuss.load_checkpoint(folder, model, opt)
    assert_same_bits(everything(opt), before)


def test_what_fails_on_one_rank_fails_on_all(tmp_path):
    on_ranks(2, _fail_on_one_rank, tmp_path)


def test_a_save_that_only_a_newer_torch_can_read_is_refused_with_the_fix(tmp_path):
    """torch 2.11 raises this for what torch 2.16 has written."""
    schuss.save_checkpoint(tmp_path, *trained(2))
    model, opt = trained(1)
    before = snapshot(opt)
    older = mock.patch.object(TensorProperties, "__setstate__", side_effect=ValueError("too many values"))
    with older, pytest.raises(ValueError, match=r"save-000001 is intact, but torch .* or a newer one"):
        schuss.load_checkpoint(tmp_path, model, opt)
    assert_same_bits(snapshot(opt), before)
