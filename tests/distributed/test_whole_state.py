"""Nothing that one rank holds is lost on the way through a host. Functions with an underscore run on every
rank. tests/checkpoints/test_resume_table.py crosses the ways to save with rules and formats."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from matrix_ranks import SHAPES, everywhere, run
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict as get_state
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict as set_state

import ranks
import schuss
from ranks import everything, on_ranks, take_steps
from saving import state_only
from support import assert_same_bits, master_of, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .* uninitialized")

FULL = [
    StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast, cpu_offload=offload)
    for broadcast, offload in ((False, False), (True, False), (True, True))
]
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
PARTIAL = {"planner": dcp.DefaultLoadPlanner(allow_partial_load=True)}
OWNING = {
    "normuon": {"dtype": torch.bfloat16},
    "dion": {},
    "shampoo": {},
    "galore_adamw": {"shapes": {**SHAPES, "large": (130, 40)}, "rank": 32, "state_dtype": "int8"},
}


def _owned_state_goes_through_torchs_full_state_dict():
    for (rule, options), (kinds, full) in zip(
        OWNING.items(),
        zip(itertools.cycle([("line", "zero"), ("zero", "line")]), [*FULL, FULL[2]]),
        strict=True,
    ):
        saver, loader = (run(kind, rule, skip_sigma=6, **options) for kind in kinds)
        take_steps(saver[1], range(3))
        take_steps(loader[1], [7])
        saved = get_state(*saver, options=full)
        assert bool(saved) == (dist.get_rank() == 0 or not full.cpu_offload)
        set_state(*loader, saved, options=full)
        assert_same_bits(*(state_only(everywhere(opt)[0]) for _, opt in (loader, saver)))
        progress = [opt.state_dict()["param_groups"][0]["progress"] for _, opt in (loader, saver)]
        assert progress[0] == progress[1]
        assert len(progress[0]["norms"]) == 3


def _a_full_state_dict_that_lacks_owned_state_is_refused_on_all_ranks():
    model, opt = run("line", "soap")
    take_steps(opt, range(3))
    before = everything(opt)
    for full in FULL:
        saved = get_state(model, opt, options=full)
        if saved:  # as release 0.1.0 saved a matrix that rank 0 did not own
            saved["state"]["tall"] = {key: saved["state"]["tall"][key] for key in ("step", "started")}
            saved["state"]["vector"]["exp_avg"].zero_()
        with pytest.raises(ValueError, match=r"\"tall\" lacks 'exp_avg'"):
            set_state(model, opt, saved, options=full)
        assert_same_bits(everything(opt), before)

    offloaded = StateDictOptions(full_state_dict=True, cpu_offload=True)
    with pytest.raises(ValueError, match="broadcast_from_rank0=True"):
        set_state(model, opt, get_state(model, opt, options=offloaded), options=offloaded)


def _a_full_state_dict_is_converted_and_not_cast():
    model, saver = ranks.run("fsdp", state_dtype="int8")
    take_steps(saver, range(2))
    for full in FULL:
        other, loader = ranks.run("fsdp")
        set_state(other, loader, get_state(model, saver, options=full), options=full)
        assert_same_bits(loader.full_state_dict()["state"], saver.plain_state_dict()["state"])


def _consolidated_state_is_whole_until_the_next_step(folder):
    model, opt = run("zero", "dion")
    take_steps(opt, range(2))
    expected = opt.full_state_dict()["state"]
    opt.consolidate_state_dict(to=1)
    opt.param_groups[0]["lr"] = 0.5
    for saved in (opt.state_dict(), opt.state_dict()):
        assert saved["param_groups"][0]["lr"] == 0.5
        assert hasattr(saved["state"][4]["exp_avg"], "placements") == (dist.get_rank() != 1)
        if dist.get_rank() == 1:
            assert_same_bits(saved["state"], expected)
    # These would hang if one rank had whole tensors and the others shards.
    assert_same_bits(opt.full_state_dict()["state"], expected)
    get_state(model, opt, options=FULL[0])
    schuss.save_checkpoint(folder, model, opt)

    for change in (lambda: take_steps(opt, [2]), lambda: schuss.load_checkpoint(folder, model, opt)):
        opt.consolidate_state_dict()
        change()
        assert hasattr(opt.state_dict()["state"][4]["exp_avg"], "placements")
    with pytest.raises(ValueError, match="'to' is 3"):
        opt.consolidate_state_dict(to=3)


def _accelerate_on_the_first_rank_alone_needs_consolidated_state(folder):
    def save():
        from accelerate import PartialState
        from accelerate.checkpointing import save_accelerator_state

        PartialState(cpu=True)
        save_accelerator_state(folder, [], [opt], [], [], process_index=0, step=0)

    _, opt = ranks.run("zero")
    take_steps(opt, range(2))
    for prepare in (lambda: None, lambda: opt.consolidate_state_dict(to=1)):
        prepare()
        if dist.get_rank() == 0:
            impatient = mock.patch("schuss._checkpoint.hosts._SECONDS_TO_ARRIVE", 0)
            with impatient, pytest.raises(ValueError, match="call save_state on every rank"):
                save()
    expected = opt.full_state_dict()["state"]
    opt.consolidate_state_dict()
    if dist.get_rank() == 0:
        save()
        assert_same_bits(torch.load(folder / "optimizer.bin")["state"], expected)


def _a_partial_load_notices_owned_state_that_is_missing(folder):
    model, opt = run("zero", "dion", {"tall": (13, 6)})
    take_steps(opt, range(2))
    saved = get_state(model, opt)
    saved["state"]["tall"] = {key: entry for key, entry in saved["state"]["tall"].items() if key != "Q"}
    dcp.save(saved, checkpoint_id=folder)
    model, opt = run("zero", "dion", {"tall": (13, 6)})
    dcp.load(room := get_state(model, opt), checkpoint_id=folder, **PARTIAL)
    if "Q" in room["state"]["tall"]:
        with pytest.raises(ValueError, match=r"\"tall\" lacks 'Q'"):
            set_state(model, opt, room)
    else:
        assert dist.get_rank() != 0


def _on_3_ranks(folder):
    _owned_state_goes_through_torchs_full_state_dict()
    _a_full_state_dict_that_lacks_owned_state_is_refused_on_all_ranks()
    _a_full_state_dict_is_converted_and_not_cast()
    _consolidated_state_is_whole_until_the_next_step(folder / "consolidated")
    _a_partial_load_notices_owned_state_that_is_missing(folder / "partial")
    _accelerate_on_the_first_rank_alone_needs_consolidated_state(folder)


def test_state_that_one_rank_holds_is_saved_whole_or_refused(tmp_path):
    pytest.importorskip("accelerate")
    on_ranks(3, _on_3_ranks, tmp_path)


def trained(kind, steps, dtype=torch.float32, **options):
    model = ranks.gpt(dtype)
    opt = kind(model.named_parameters(), lr=0.01, **options)
    take_steps(opt, range(steps))
    return model, opt


def load_partly(folder, saver, loader):
    dcp.save(get_state(*saver), checkpoint_id=folder)
    dcp.load(room := get_state(*loader), checkpoint_id=folder, **PARTIAL)
    set_state(*loader, room)


@pytest.mark.parametrize("steps", [0, 1], ids=["new", "trained"])
def test_a_partial_load_refuses_moments_that_it_never_filled(steps, tmp_path):
    for saver, loader, message in (
        (trained(schuss.Lion, 2), trained(schuss.AdamW, steps), "lacks 'exp_avg_sq'"),
        (trained(schuss.AdamW, 2), trained(schuss.SGD, steps, momentum=0.9), "never loaded"),
        (trained(schuss.AdamW, 2), trained(schuss.AdamW, steps, state_dtype="int8"), "exp_avg_scale"),
    ):
        with pytest.raises(ValueError, match=message):
            load_partly(tmp_path, saver, loader)


def test_a_partial_load_restarts_masters_that_the_checkpoint_lacks(tmp_path):
    model, opt = trained(schuss.AdamW, 1, torch.bfloat16)
    assert not master_of(opt, model.gain).equal(model.gain.float())
    load_partly(tmp_path, trained(torch.optim.AdamW, 2, torch.bfloat16), (model, opt))
    assert master_of(opt, model.gain).equal(model.gain.float())


def test_a_partial_load_goes_on_with_the_momentum_of_torchs_sgd(tmp_path):
    theirs = trained(torch.optim.SGD, 2, momentum=0.9, dampening=0.5)
    ours = trained(schuss.SGD, 0, momentum=0.9, dampening=0.5)
    ours[0].load_state_dict(theirs[0].state_dict())
    load_partly(tmp_path, theirs, ours)
    for _, opt in (ours, theirs):
        take_steps(opt, [2])
    torch.testing.assert_close(ours[0].state_dict(), theirs[0].state_dict())


def test_torchs_state_dict_may_be_kept_edited_and_set_again():
    model, opt = trained(schuss.AdamW, 2)
    saved = get_state(model, opt)
    take_steps(opt, [2])
    saved["state"]["gain"]["exp_avg"].zero_()
    expected = snapshot(opt)
    set_state(model, opt, saved)
    assert_same_bits(snapshot(opt), expected)


def stages(cut):
    """Which of its groups comes first depends on where a stage begins."""
    torch.manual_seed(0)
    layers = [("tokens", nn.Embedding(9, 4)), *((f"block{n}", nn.Linear(4, 4)) for n in range(3))]
    recipe = {
        "schedule": {"name": "linear", "warmup_steps": 4, "total_steps": 8},
        "loss_scale": {"initial": 4, "window": 2},
        "groups": [{"role": ["bias", "embedding"], "weight_decay": 0, "lr": 0.1}],
    }
    parts = [nn.ModuleDict(part).bfloat16() for part in (layers[:cut], layers[cut:]) if part]
    return [(part, schuss.build(part, recipe)) for part in parts]


def flattened(run):
    return {key: value for stage in run for key, value in get_state(*stage, options=FLAT).items()}


@pytest.mark.parametrize("through", ["dcp", "a copy"])
@pytest.mark.parametrize("cut", [1, 2, 3, 4])
def test_a_flattened_checkpoint_loads_with_the_stages_cut_anywhere(cut, through, tmp_path):
    def train(run, steps):
        for step, (part, opt) in itertools.product(steps, run):
            for name, p in part.named_parameters():
                p.grad = torch.full_like(p, len(name) - 3 * step)
            opt.step()
            opt.zero_grad()
        return {key: value for _, opt in run for key, value in everything(opt).items()}

    unbroken, resumed = stages(2), stages(cut)
    weights = train(unbroken, range(3))
    saved = copy.deepcopy(flattened(unbroken))
    if through == "dcp":
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(saved := flattened(resumed), checkpoint_id=tmp_path)
    for part, opt in resumed:
        part.load_state_dict({name: weights[name] for name in part.state_dict()})
        set_state(part, opt, saved, options=FLAT)
    assert_same_bits(train(resumed, range(3, 5)), train(unbroken, range(3, 5)))


def test_a_new_optimizer_asks_a_flattened_checkpoint_for_progress_only_in_its_first_group():
    """Release 0.1.0 saved it nowhere else."""
    (stage,) = stages(4)
    names = {key.removeprefix("param_groups.").removesuffix(".progress") for key in flattened([stage])}
    assert names & set(stage[0].state_dict()) == set(stage[1].param_groups[0]["param_names"])
