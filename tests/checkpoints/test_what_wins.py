"""What a load takes from the checkpoint, what it leaves, and when it says so."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
from runs import layer, through_dcp, train, warnings_of_schuss
from torch.optim import lr_scheduler

import schuss
from saving import through_a_file
from support import assert_same_bits, snapshot

SAVED = {"lr": 0.5, "weight_decay": 0.25, "max_grad_norm": 2.0}


def messages_of_loading(opt, saved):
    with warnings_of_schuss() as messages:
        opt.load_state_dict(saved)
    return messages


@pytest.mark.parametrize(
    "make",
    [
        lambda model, **options: schuss.AdamW(model.named_parameters(), **options),
        lambda model, **options: schuss.AdamW([{"params": model.parameters(), **options}], lr=0.001),
        lambda model, **options: schuss.Optimizer(model.parameters(), **options),
        lambda model, **options: schuss.build(model, options),
    ],
    ids=["class", "group", "by name", "recipe"],
)
def test_one_warning_names_each_option_that_was_passed_and_is_replaced(make):
    model = layer()
    saved = train(schuss.AdamW(model.parameters(), **SAVED), [0]).state_dict()
    opt = make(model, lr=0.001, max_grad_norm=1.0, betas=[0.9, 0.999])  # that rate is also the default
    assert messages_of_loading(opt, opt.state_dict()) == []

    (message,) = messages_of_loading(opt, saved)

    assert "lr=0.5 in place of 0.001, max_grad_norm=2.0 in place of 1.0." in message
    assert "fixed_fields=['lr', 'max_grad_norm']" in message
    assert {key: opt.param_groups[0][key] for key in SAVED} == SAVED
    saved["param_groups"][0]["lr"] = 0.75
    assert messages_of_loading(opt, saved) == []


@pytest.mark.parametrize(
    "options", [{}, SAVED, {"lr": 1.0, "fixed_fields": ["lr"]}, {"state_dtype": "bf16", "skip_sigma": 6}]
)
def test_a_load_that_replaces_nothing_of_the_users_is_silent(options):
    model = layer()
    saved = train(schuss.AdamW(model.parameters(), **SAVED), [0]).state_dict()
    assert messages_of_loading(schuss.AdamW(model.parameters(), **options), saved) == []


@pytest.mark.parametrize("scheduler_first", [True, False])
@pytest.mark.parametrize(
    "attach",
    [
        lambda opt: lr_scheduler.LambdaLR(opt, lambda n: n / 10),
        lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10),
    ],
    ids=["warm-up", "one cycle"],
)
def test_what_a_scheduler_has_moved_is_no_reason_to_warn(attach, scheduler_first):
    saver, loader = (schuss.AdamW(layer().parameters(), lr=0.01, betas=(0.8, 0.9)) for _ in range(2))
    train(saver, range(2), attach(saver))
    if scheduler_first:
        attach(loader)
    assert messages_of_loading(loader, saver.state_dict()) == []
    assert loader.param_groups[0]["lr"] == saver.param_groups[0]["lr"]


def test_a_warning_that_is_made_an_error_changes_nothing():
    saved = train(schuss.AdamW(layer().parameters(), **SAVED), [0]).state_dict()
    opt = train(schuss.AdamW(layer().parameters(), lr=0.1), [1])
    before = snapshot(opt)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="in place of"):
            opt.load_state_dict(saved)
    assert_same_bits(snapshot(opt), before)


@pytest.mark.parametrize("gradient", [101, 127, 128, 255])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_state_that_holds_whole_numbers_is_not_taken_for_codes(gradient, dtype, tmp_path):
    model = layer()
    options = {"momentum": 0.9} | ({} if dtype == "fp32" else {"state_dtype": dtype})
    opt = schuss.SGD(model.parameters(), **options)
    model.weight.grad, model.bias.grad = torch.full((64, 64), float(gradient)), torch.ones(64)
    opt.step()
    opt.zero_grad()
    before = snapshot(opt)
    for _ in range(2):
        opt.load_state_dict(opt.state_dict())
    assert_same_bits(snapshot(opt), before)
    if gradient % 128 != 127 or dtype == "bf16":  # or else those are the codes of a constant
        assert_same_bits(
            snapshot(through_dcp(tmp_path, model, opt, schuss.SGD(model.parameters(), **options))), before
        )


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "defaults",
    [
        lambda: default_dtype(torch.bfloat16),
        lambda: default_dtype(torch.float64),
        lambda: torch.device("meta"),
    ],
    ids=["bf16", "float64", "meta"],
)
@pytest.mark.parametrize(
    "rule", ["adamw", "adafactor", "adamwschedulefree", "normuon", "dion", "shampoo", "soap", "galore_adamw"]
)
def test_torchs_default_dtype_and_device_change_nothing(rule, defaults, tmp_path):
    def resumed(model, folder):
        options = {"max_grad_norm_ratio": 1.5} | ({"rank": 4} if "galore" in rule else {})
        saver, loader, last = (
            schuss.Optimizer([model.weight], rule, state_dtype=dtype, **options)
            for dtype in ("fp32", "int8", "bf16")
        )
        saver.train()
        train(saver, range(2)).state[model.weight]["step"].fill_(1001)
        loader.load_state_dict(through_a_file(saver.state_dict()))
        schuss.save_checkpoint(folder, model, loader)
        schuss.load_checkpoint(folder, model, last)
        last.load_state_dict(last.plain_state_dict())
        return train(copy.deepcopy(last), [2])

    expected, model = resumed(layer(torch.bfloat16), tmp_path / "usual"), layer(torch.bfloat16)
    with defaults():
        found = resumed(model, tmp_path / "other")
    assert snapshot(found)["0.step"] == 1002
    assert_same_bits(snapshot(found), snapshot(expected))
