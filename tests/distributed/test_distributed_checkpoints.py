"""A run goes on from a checkpoint under any sharding. Functions with an underscore run on every rank."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import schuss
from ranks import everything, gpt, on_mesh, on_ranks, run, spread, take_steps
from saving import load, save, state_only, through_a_file
from support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .* uninitialized")

SCHEDULE = {"name": "cosine", "warmup_steps": 1, "total_steps": 6}
FORMATS = {
    "fp32": {"schedule": SCHEDULE, "loss_scale": {"initial": 4, "window": 3}},
    "int8": {"schedule": SCHEDULE, "state_dtype": "int8", "dtype": torch.bfloat16},
}
SAVED_AS = [("fp32", "schuss"), ("fp32", "flat"), ("int8", "schuss"), ("int8", "torch")]


def uninterrupted(steps, **options):
    _, opt = run("one", **options)
    take_steps(opt, range(steps))
    return everything(opt)


def _save_two_steps(kind, cases, folder):
    for name, way in cases:
        model, opt = run(kind, **FORMATS[name])
        take_steps(opt, range(2))
        save(way, folder / name / way, model, opt)


def _resume(kind, cases, folder):
    for name, way in cases:
        model, opt = run(kind, **FORMATS[name])
        load(way, folder / name / way, model, opt)
        take_steps(opt, range(2, 4))
        assert_same_bits(everything(opt), uninterrupted(4, **FORMATS[name]))


@pytest.mark.parametrize(("saver", "loader"), [("fsdp", "zero"), ("zero", "fsdp")])
def test_a_run_saved_on_2_ranks_goes_on_unchanged_on_3_and_on_1(saver, loader, tmp_path, product):
    cases = [case for kind, case in product(("fsdp", "zero"), SAVED_AS) if kind == saver]
    on_ranks(2, _save_two_steps, saver, cases, tmp_path)
    on_ranks(3, _resume, loader, cases, tmp_path)
    _resume("one", cases, tmp_path)


def _cut_saved_rows(folder):
    options = {"state_dtype": "int8", "dtype": torch.bfloat16}
    (one_model, one), (model, opt) = (
        run("one", state_dtype="fp32", dtype=torch.bfloat16),
        run("fsdp+tp", **options),
    )
    load("schuss", folder, model, opt)
    load("schuss", folder, one_model, one)
    found, decoded = everything(opt), everything(one)
    cut = "blocks.0.mlp.2.weight"
    assert found["lm_head.weight/exp_avg"].dtype == torch.uint8
    for key in (cut, f"{cut}/exp_avg", f"{cut}/exp_avg_sq", f"{cut}/weight_remainder"):
        assert_same_bits(found[key], decoded[key])

    # Between blocks, the codes and their scales are cut as they are.
    values = torch.randn(8, 1024, generator=torch.Generator().manual_seed(0))
    whole = schuss.AdamW([("w", torch.nn.Parameter(values.clone()))], state_dtype="int8")
    take_steps(whole, [0])
    parts = schuss.AdamW(
        [("w", on_mesh(whole.param_groups[0]["params"][0].detach().clone(), 1))], state_dtype="int8"
    )
    parts.load_state_dict(whole.state_dict())
    assert_same_bits(everything(parts), everything(whole))


def test_8_bit_state_loads_into_tensor_parallel_shards(tmp_path):
    model, opt = run("one", state_dtype="int8", dtype=torch.bfloat16)
    take_steps(opt, range(2))
    save("schuss", tmp_path, model, opt)
    on_ranks(4, _cut_saved_rows, tmp_path)


def test_torchs_own_loader_cannot_pass_8_bit_codes_off_as_moments(tmp_path):
    model, opt = run("one", state_dtype="int8")
    take_steps(opt, range(2))
    save("torch", tmp_path, model, opt)
    with pytest.raises(ValueError, match=r'"tokens.weight" holds 8-bit codes'):
        load("torch", tmp_path, *run("one"))


def _take_over_from_torch(folder):
    model = gpt()
    spread(model, "fsdp")
    theirs = torch.optim.AdamW(model.named_parameters(), lr=0.01)
    take_steps(theirs, range(2))
    save("torch", folder, model, theirs)
    other = gpt()
    ours = schuss.AdamW(other.named_parameters(), shard=True)
    load("torch", folder, other, ours)
    take_steps(ours, [2])
    torch.testing.assert_close(everything(ours), uninterrupted(3))


def test_a_sharded_checkpoint_of_torchs_adamw_loads(tmp_path):
    on_ranks(2, _take_over_from_torch, tmp_path)


def _pass_whole_state(product):
    cases = (FORMATS["int8"], {"rule": "adafactor", "relative_step": False})
    for options, kind in product(cases, ("one", "zero", "fsdp")):
        (_, saver), (_, loader) = run("fsdp", **options), run(kind, **options)
        take_steps(saver, range(2))
        loader.load_state_dict(through_a_file(saver.full_state_dict()))
        assert_same_bits(*(state_only(everything(opt)) for opt in (loader, saver)))

    (model, saver), (other, loader) = run("zero"), run("fsdp")
    take_steps(saver, range(2))
    whole = StateDictOptions(full_state_dict=True)
    set_optimizer_state_dict(
        other, loader, get_optimizer_state_dict(model, saver, options=whole), options=whole
    )
    assert_same_bits(*(state_only(everything(opt)) for opt in (loader, saver)))


def test_a_full_state_dict_loads_under_any_sharding(product):
    on_ranks(3, _pass_whole_state, product)


def _load_the_first_ranks_file(folder):
    (_, opt), (_, loader) = run("zero"), run("zero")
    take_steps(opt, range(2))
    loader.load_state_dict(through_a_file(opt.state_dict(), weights_only=False))
    assert_same_bits(*(state_only(everything(each)) for each in (loader, opt)))

    if dist.get_rank() == 0:
        torch.save(opt.state_dict(), folder / "first.pt")
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match=r'"tokens.weight" is a shard, and not the one'):
            loader.load_state_dict(torch.load(folder / "first.pt", weights_only=False))
    assert_same_bits(*(state_only(everything(each)) for each in (loader, opt)))


def test_a_rank_loads_its_own_shard_but_never_anothers(tmp_path):
    on_ranks(2, _load_the_first_ranks_file, tmp_path)


def _die_while_saving(folder):
    model, opt = run("zero")
    take_steps(opt, range(2))
    save("schuss", folder, model, opt)
    take_steps(opt, [2])
    if dist.get_rank() == 1:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    schuss.save_checkpoint(folder, model, opt, {"step": 3}, keep=1)


def test_a_run_killed_during_a_save_resumes_from_the_one_before(tmp_path):
    with pytest.raises((ChildProcessError, AssertionError)):
        on_ranks(2, _die_while_saving, tmp_path)
    assert list(tmp_path.glob("save-000002/*.distcp"))
    model, opt = run("one")
    load("schuss", tmp_path, model, opt)
    assert_same_bits(everything(opt), uninterrupted(2))

    (tmp_path / "save-notes").mkdir()
    for _ in range(2):
        schuss.save_checkpoint(tmp_path, model, opt)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["save-000003", "save-000004", "save-notes"]


def test_a_checkpoint_keeps_names_for_an_optimizer_that_has_none(device, tmp_path):
    model, opt = run("one", device=device)
    take_steps(opt, range(2))
    path = schuss.save_checkpoint(tmp_path, model, opt)
    other = gpt(device=device)
    loader = schuss.AdamW(list(other.parameters())[::-1])
    assert schuss.load_checkpoint(path, other, loader) == {}
    for old, new in zip(model.parameters(), other.parameters(), strict=True):
        assert_same_bits(loader.state[new], opt.state[old])


def test_a_checkpoint_that_is_missing_or_of_another_model_changes_nothing(tmp_path):
    model, opt = run("one")
    assert schuss.load_checkpoint(tmp_path / "new", model, opt, missing_ok=True) == {}
    with pytest.raises(FileNotFoundError, match="missing_ok"):
        schuss.load_checkpoint(tmp_path, model, opt)
    with pytest.raises(ValueError, match="parameter 0 of the optimizer is not the model's"):
        schuss.save_checkpoint(tmp_path, gpt(), opt)
    with pytest.raises(ValueError, match="'keep' is 0"):
        schuss.save_checkpoint(tmp_path, model, opt, keep=0)

    schuss.save_checkpoint(tmp_path, model, opt)
    take_steps(opt, [0])
    before = everything(opt)
    model.register_buffer("added", torch.ones(3))
    with pytest.raises(ValueError, match=r'"added" is missing in .*, but of shape \(3,\) in the model'):
        schuss.load_checkpoint(tmp_path, model, opt)
    assert_same_bits(everything(opt), before)
