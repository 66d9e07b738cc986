"""Whole tiles of 8-bit state have their own loop on each device, which must give the general one's bits."""

import pytest
import torch

import schuss
from schuss import _engine
from support import assert_same_bits, snapshot

RULES = {"adamw": {}, "adam": {}, "lion": {}, "sgd": {"momentum": 0.9}, "sophiag": {}}
STORAGE = {"auto": torch.float32, **dict.fromkeys(("split", "split8", "stochastic"), torch.bfloat16)}


def train(rule, master, columns, device="cpu", overflow=False, **options):
    generator = torch.Generator().manual_seed(0)
    param = torch.randn(8, columns, generator=generator).to(device, STORAGE[master])
    options |= {"lr": 0.01, "weight_decay": 0.1, "master": master, "state_dtype": "int8", **RULES[rule]}
    opt = schuss.Optimizer([param], rule, **options)
    for step in range(3):
        # Each row spreads over more octaves than the one before, and so gets a coarser window.
        octaves = torch.arange(8.0)[:, None] ** 2 * torch.rand(param.shape, generator=generator)
        grad = torch.randn(param.shape, generator=generator).sign() * 2**-octaves
        grad[1, ::3] = grad[2, :256] = 0
        if overflow:
            grad[3, 300], grad[5, 0] = torch.finfo(torch.bfloat16).max, torch.inf
        if step == 1:
            param[4] = 0  # which leaves its remainders behind
        param.grad = grad.to(device, param.dtype)
        opt.update_hessian()
        opt.step()
    # A NaN's own bits are not promised.
    return {
        key: t.nan_to_num(7) for key, t in snapshot(opt).items() if not overflow or "remainder" not in key
    }


@pytest.mark.parametrize("master", STORAGE)
@pytest.mark.parametrize("rule", RULES)
def test_on_every_instruction_set(rule, master, monkeypatch):
    for columns, overflow in ((512, False), (512, True), (600, False)):
        # A limit on gradient values takes the general loops. This one clips nothing that is finite.
        general = {"metrics_every": 1} if overflow else {"max_grad_value": 1e38}
        monkeypatch.setenv("SCHUSS_ISA", _engine.instruction_sets()[0])
        expected = train(rule, master, columns, overflow=overflow, **general)
        for instruction_set in _engine.instruction_sets():
            monkeypatch.setenv("SCHUSS_ISA", instruction_set)
            assert_same_bits(train(rule, master, columns, overflow=overflow), expected)


@pytest.mark.parametrize("columns", [512, 600])
def test_on_every_device(columns, device):
    assert_same_bits(
        train("adamw", "split8", columns, device), train("adamw", "split8", columns, max_grad_value=1e38)
    )
