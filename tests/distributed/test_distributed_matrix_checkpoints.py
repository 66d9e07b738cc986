"""Checkpoints of state that one rank owns. Functions with an underscore run on every rank."""

import pytest
import torch
import torch.distributed as dist
from matrix_ranks import SHAPES, everywhere, run

import schuss
from ranks import everything, on_ranks, take_steps
from saving import load, save, state_only, through_a_file
from support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .* uninitialized")

# Large enough for 8-bit state. SOAP's moments and Dion's have the parameter's shape.
SAVED = {
    "normuon": {"dtype": torch.bfloat16, "master": "fp32"},
    "dion": {"dtype": torch.bfloat16},
    "soap": {},
    "galore_adamw": {"shapes": {**SHAPES, "large": (130, 40)}, "rank": 32, "state_dtype": "int8"},
    "galore_adafactor": {},
}
# A rule, the way in which it is saved, and how the 4 ranks that load it cut the matrices.
QUICK = [("normuon", "torch", "zero"), ("soap", "schuss", "square"), ("galore_adamw", "schuss", "square")]
FURTHER = [(rule, "schuss", "square") for rule in ("normuon", "dion", "galore_adafactor")]
FURTHER += [("galore_adamw", "torch", "zero")]


def _save(cases, folder):
    for rule, way, _ in cases:
        model, opt = run("line", rule, **SAVED[rule])
        take_steps(opt, range(3))
        save(way, folder / rule, model, opt)


def _resume(cases, folder):
    for rule, way, kind in cases:
        _, one = run("one", rule, **SAVED[rule])
        take_steps(one, range(5))
        model, opt = run(kind if dist.is_initialized() else "one", rule, **SAVED[rule])
        load(way, folder / rule, model, opt)
        assert rule != "soap" or everywhere(opt)[1]["tall/exp_avg"] == 1
        take_steps(opt, range(3, 5))
        torch.testing.assert_close(everywhere(opt)[0], everything(one), msg=f"{rule}, {way}: {{}}".format)
        assert rule != "galore_adamw" or everything(one)["large/exp_avg"].dtype == torch.uint8


def _pass_state_dicts(kind, rules):
    def state_of(opt):
        return state_only(everything(opt))

    for rule in rules:
        options = SAVED[rule]
        (_, one), (_, many) = (run(way, rule, **options) for way in ("one", kind))
        for opt in (one, many):
            take_steps(opt, range(2))
        full = through_a_file(many.full_state_dict())
        torch.testing.assert_close(full["state"], one.state_dict()["state"])
        torch.testing.assert_close(many.plain_state_dict()["state"], one.plain_state_dict()["state"])
        for saved in (full, through_a_file(many.state_dict(), weights_only=False)):
            _, loader = run(kind, rule, **options)
            loader.load_state_dict(saved)
            assert_same_bits(state_of(loader), state_of(many))
        _, loader = run(kind, rule, **options)
        loader.load_state_dict(one.state_dict())
        torch.testing.assert_close(state_of(loader), state_of(many))


def _miss_owned_state(folder):
    shapes = {"tall": (13, 6)}
    model, opt = run("zero", "dion", shapes)
    take_steps(opt, range(2))
    without = opt.full_state_dict()
    without["state"][0] = {"step": without["state"][0]["step"]}
    before = everything(opt)
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match=r"\"tall\" lacks 'momentum'.* another rank owned"):
            opt.load_state_dict(without)
    assert_same_bits(everything(opt), before)

    opt.state[model["tall"]].pop("Q", None)
    schuss.save_checkpoint(folder, model, opt)
    model, opt = run("zero", "dion", shapes)
    take_steps(opt, [0])
    before = everything(opt)
    with pytest.raises(ValueError, match=r"\"tall\" lacks 'Q'"):
        schuss.load_checkpoint(folder, model, opt)
    assert_same_bits(everything(opt), before)


def _take_saved_options(folder):
    model, saver = run("zero", "galore_adamw", proj_type="left")
    take_steps(saver, range(2))
    schuss.save_checkpoint(folder, model, saver)
    model, loader = run("zero", "galore_adamw", proj_type="right")
    schuss.load_checkpoint(folder, model, loader)
    assert_same_bits(everywhere(loader)[0], everywhere(saver)[0])


def _on_3_ranks(folder):
    _save(QUICK, folder)
    _pass_state_dicts("zero", ["dion"])
    _miss_owned_state(folder / "damaged")
    _take_saved_options(folder / "other")


def _on_4_ranks(folder):
    _resume(QUICK, folder)
    _pass_state_dicts("square", ["galore_adamw"])


def test_owned_state_saved_on_3_ranks_loads_on_4_and_on_1_or_is_refused(tmp_path):
    on_ranks(3, _on_3_ranks, tmp_path)
    on_ranks(4, _on_4_ranks, tmp_path)
    _resume(QUICK, tmp_path)


@pytest.mark.slow
def test_so_does_that_of_further_rules(tmp_path):
    on_ranks(3, _save, FURTHER, tmp_path)
    on_ranks(4, _resume, FURTHER, tmp_path)
    _resume(FURTHER, tmp_path)
    on_ranks(3, _pass_state_dicts, "zero", ["normuon", "galore_adamw"])
    on_ranks(4, _pass_state_dicts, "square", ["soap"])
