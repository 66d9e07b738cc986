"""master_weight and set_master_weight in one process, and QK-clip, which is made of them."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import schuss
from checkpoints.runs import layer, through_dcp, train
from schuss._step import offload
from support import assert_same_bits, give_gradients, master_of, random_parameters, snapshot

FORMATS = [
    (torch.float32, "auto"),
    *((torch.bfloat16, master) for master in ("split", "split8", "fp32", "stochastic", "none")),
    *((torch.float16, master) for master in ("fp32", "none")),
]
EXAMPLE = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "qk_clip.py")))


def assert_stores(opt, p, value, master):
    read = opt.master_weight(p)
    assert (read.device, read.stride()) == (p.device, torch.empty_like(p).stride())
    assert_same_bits(read, master_of(SimpleNamespace(state={p: on_device(opt.state.get(p, {}), p)}), p))
    if master == "split8":
        torch.testing.assert_close(read, value, rtol=2**-16, atol=0)
    else:
        assert_same_bits(read, value.to(p.dtype).float() if master in ("stochastic", "none") else value)


def on_device(state, p):
    return {key: entry.to(p.device) for key, entry in state.items()}


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize(("dtype", "master"), FORMATS, ids=str)
def test_a_value_is_kept_as_its_format_allows_and_the_next_step_starts_from_it(
    dtype, master, offloaded, device, monkeypatch
):
    monkeypatch.setattr(offload, "is_remote", lambda tensor: True)
    params = random_parameters([(9, 301), (), (0, 3), (5, 4), (6, 8)], device, dtype)
    params[3].data, params[4].data = params[3].data.T, params[4].data[:, ::2]
    opt = schuss.SGD(params, lr=2**-14, master=master, offload=offloaded)
    for p in params:
        assert_same_bits(opt.master_weight(p), p.float())
    assert not opt.state

    for _ in range(2):  # before the first step, and after it
        values = [torch.randn(p.shape).to(device) for p in params]
        for p, value in zip(params, values, strict=True):
            opt.set_master_weight(p, value)
            assert_stores(opt, p, value, master)
            p.grad = torch.ones_like(p)
        opt.step()
        for p, value in zip(params, values, strict=True):
            if master in ("auto", "split", "fp32"):
                assert_stores(opt, p, value - 2**-14, master)
        before = snapshot(opt)
        for p in params:
            opt.set_master_weight(p, opt.master_weight(p))
        assert_same_bits(snapshot(opt), before)


@pytest.mark.parametrize("master", ["split", "fp32"])
def test_zeros_ties_and_extremes_keep_their_bits(master, device):
    values = torch.tensor([0.0, -0.0, 1e-45, -1e-39, 1 + 2**-8, -1 - 2**-8, 3e38, torch.inf, -torch.inf])
    (p,) = random_parameters([values.shape], device, torch.bfloat16)
    opt = schuss.AdamW([p], master=master)
    opt.set_master_weight(p, values.double())
    assert_same_bits(opt.master_weight(p), values)
    torch.testing.assert_close(p.detach().float().cpu(), values, rtol=2**-8, atol=1e-40)


@pytest.mark.parametrize("master", ["split", "fp32"])
def test_a_weight_that_the_user_has_overwritten_decides(master):
    model = layer(torch.bfloat16)
    opt = train(schuss.AdamW(model.parameters(), master=master), range(2))
    torch.nn.init.zeros_(model.weight)
    assert opt.master_weight(model.weight).abs().max() < 1e-40


@pytest.mark.parametrize("rule", ["adamw", "adamwschedulefree", "adafactor", "muon", "soap"])
def test_a_bf16_run_that_is_set_to_fp32_weights_is_the_fp32_run(rule):
    wide, narrow = (random_parameters([(8, 12), (6, 6)], dtype=d) for d in (torch.float32, torch.bfloat16))
    optimizers = [schuss.Optimizer(params, rule) for params in (wide, narrow)]
    for p, twin in zip(narrow, wide, strict=True):
        optimizers[1].set_master_weight(p, twin)
    for _ in range(3):
        give_gradients(wide, narrow)
        for opt in optimizers:
            opt.train()
            opt.step()
    for p, twin in zip(narrow, wide, strict=True):
        assert_same_bits(optimizers[1].master_weight(p), twin)


def test_a_distributed_checkpoint_loads_whole_after_a_master_was_set(tmp_path):
    model = layer(torch.bfloat16)
    saver, loader = train(schuss.AdamW(model.parameters()), range(2)), schuss.AdamW(model.parameters())
    loader.set_master_weight(model.bias, model.bias)
    assert_same_bits(snapshot(through_dcp(tmp_path, model, saver, loader)), snapshot(saver))


def test_the_result_is_a_copy_and_autograd_sees_a_write():
    model = layer()
    opt = schuss.AdamW(model.parameters())
    opt.master_weight(model.weight).zero_()
    assert model.weight.any()
    loss = model.weight.square().sum()
    opt.set_master_weight(model.weight, torch.ones(64, 64))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_wrong_parameter_or_value_is_refused():
    model = layer(torch.bfloat16)
    opt = schuss.AdamW(model.named_parameters())
    before = snapshot(opt)
    with pytest.raises(ValueError, match="not one of the optimizer's parameters"):
        opt.master_weight(model.weight.detach())
    for value in (torch.ones(64), torch.ones(64, 64, dtype=torch.int32), 1.0):
        with pytest.raises(ValueError, match=r'value for parameter "weight".*shape \(64, 64\)'):
            opt.set_master_weight(model.weight, value)
    assert_same_bits(snapshot(opt), before)


def test_qk_clip_bounds_the_logits_of_a_run_that_still_learns():
    (_, free), (loss, clipped) = (EXAMPLE.train(80, threshold) for threshold in (1e9, EXAMPLE.THRESHOLD))
    assert clipped < 1.5 * EXAMPLE.THRESHOLD < free / 2
    assert loss < 0.2


def test_qk_clip_scales_bf16_masters_as_pytorch_optimizers_muonclip_scales_fp32_weights():
    package = pytest.importorskip("pytorch_optimizer")
    wide = EXAMPLE.Attention()
    narrow = copy.deepcopy(wide).bfloat16()
    ours = schuss.Muon(narrow.parameters())
    for p, twin in zip(narrow.parameters(), wide.parameters(), strict=True):
        ours.set_master_weight(p, twin)
    tokens = 3 * torch.randn(4, EXAMPLE.LENGTH, EXAMPLE.WIDTH)
    wide(tokens)
    narrow.max_logits = before = wide.max_logits
    threshold = before.median().item()
    groups = [
        {"params": [getattr(wide, role).weight], "use_muon": True, "attention_name": "only", "qk_clip": role}
        for role in ("query", "key")
    ]

    package.MuonClip(groups, qk_clip_threshold=threshold).step(attention_max_logits={"only": before})
    EXAMPLE.qk_clip(ours, narrow, threshold)

    for p, twin in zip(narrow.parameters(), wide.parameters(), strict=True):
        torch.testing.assert_close(ours.master_weight(p), twin.detach(), rtol=3e-7, atol=0)
    wide(tokens)
    assert (before > threshold).any()
    torch.testing.assert_close(wide.max_logits, before.clamp(max=threshold))
    clipped = snapshot(ours)
    narrow.max_logits = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])
    EXAMPLE.qk_clip(ours, narrow, threshold)
    assert_same_bits(snapshot(ours), clipped)
