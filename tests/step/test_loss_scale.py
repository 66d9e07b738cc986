import copy

import pytest
import torch
from torch import nn

import schuss
from support import assert_same_bits, parameters_of, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:schuss skipped")

EVENTS = "X.XX....X.X"  # X is an overflow
SMALL = {"initial": 16, "window": 3}


def optimizer(loss_scale, device="cpu"):
    return schuss.SGD([nn.Parameter(torch.ones(3, device=device))], lr=1.0, loss_scale=loss_scale)


def scale_of(opt):
    return float(opt.scale(torch.ones((), device=parameters_of(opt)[0].device)))


def trace(opt, events):
    """The scale after each event."""
    (param,) = parameters_of(opt)
    scales = []
    for event in events:
        param.grad = torch.full_like(param, torch.inf if event == "X" else 1.0)
        opt.step()
        scales.append(scale_of(opt))
    return scales


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [16, 16, 8, 4, 4, 4, 8, 8, 8, 8, 4]),
        ({"style": "torch"}, [8, 8, 4, 2, 2, 2, 4, 4, 2, 2, 1]),
        ({"style": "deepspeed"}, [16, 16, 8, 4, 4, 4, 4, 8, 8, 8, 4]),
        ({"style": "deepspeed", "consecutive_hysteresis": True}, [16, 16, 16, 8, 8, 8, 8, 16, 16, 16, 16]),
    ],
    ids=str,
)
def test_the_scale_follows_the_trace_of_its_style_across_any_checkpoint(options, expected, device):
    for cut in range(len(EVENTS) + 1):
        first, second = (optimizer(SMALL | options, device) for _ in range(2))
        before = trace(first, EVENTS[:cut])
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        assert before + trace(second, EVENTS[cut:]) == expected


def random_events():
    return "".join("X" if overflow else "." for overflow in torch.rand(200) < 0.15)


def test_the_torch_style_is_grad_scaler():
    events, expected = random_events(), []
    param = nn.Parameter(torch.ones(3))
    reference, scaler = torch.optim.SGD([param]), torch.amp.GradScaler("cpu", growth_interval=3)
    for event in events:
        reference.zero_grad()
        scaler.scale(param.sum() * (torch.inf if event == "X" else 1)).backward()
        scaler.step(reference)
        scaler.update()
        expected.append(scaler.get_scale())
    assert trace(optimizer({"style": "torch", "window": 3}), events) == expected


@pytest.mark.parametrize(
    ("loss_scale", "first"),
    [(None, 1), (128, 128), ("dynamic", 2**32), ({"style": "deepspeed"}, 2**16)],
    ids=str,
)
def test_the_first_scale(loss_scale, first, device):
    assert scale_of(optimizer(loss_scale, device)) == first


def test_the_scale_stays_between_its_floor_and_its_ceiling(device):
    opt = optimizer({"initial": 8, "window": 1, "hysteresis": 1, "min": 3, "max": 16}, device)
    assert trace(opt, "..XXXX.") == [16, 16, 8, 4, 3, 3, 6]


def test_a_constant_scale_is_divided_out_and_still_skips(device):
    opt = optimizer(4, device)
    assert trace(opt, ".X.") == [4, 4, 4]
    assert parameters_of(opt)[0].tolist() == [0.5] * 3


def regression(device, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device, dtype)
    x = torch.randn(64, 8).to(device, dtype)
    # Small enough that fp16 gradients vanish without a scale.
    return model, lambda: 1e-8 * (model(x).float() - x[:, :1].float()).square().mean()


def test_an_fp16_run_recovers_from_forced_overflows_and_ends_where_fp32_does(device):
    options = {
        "lr": 1e-2,
        "eps": 1e-16,
        "max_grad_norm": 1.0,
        "schedule": {"name": "linear", "total_steps": 60},
    }
    model, loss = regression(device, torch.float16)
    loss().backward()
    assert not any(p.grad.any() for p in model[0].parameters())
    first_loss = loss().item()

    opt = schuss.AdamW(model.parameters(), **options, loss_scale={"initial": 2.0**45, "window": 10})
    applied, skips = 0, []
    for attempt in range(200):
        opt.zero_grad()
        opt.scale(loss() * (1e12 if attempt in (20, 21, 22, 40) else 1)).backward()
        before = snapshot(opt)
        opt.step()
        if opt.metrics()["skipped"]:
            skips.append(attempt)
            assert_same_bits({key: snapshot(opt)[key] for key in before}, before)
        elif (applied := applied + 1) == 60:
            break

    wide, wide_loss = regression(device, torch.float32)
    reference = schuss.AdamW(wide.parameters(), **options)
    for _ in range(60):
        reference.zero_grad()
        wide_loss().backward()
        reference.step()
    assert {0, 20, 21, 22, 40} <= set(skips)
    assert applied == 60
    assert loss().item() < 0.05 * first_loss
    assert loss().item() == pytest.approx(wide_loss().item(), rel=0.05)


def test_torchs_grad_scaler_drives_it_as_it_does_torchs_adamw(device):
    results = []
    for cls in (schuss.AdamW, torch.optim.AdamW):
        model, loss = regression(device, torch.float32)
        opt, scaler = cls(model.parameters(), eps=1e-12), torch.amp.GradScaler(device, growth_interval=2)
        for event in EVENTS:
            opt.zero_grad()
            scaler.scale(loss() * (torch.inf if event == "X" else 1)).backward()
            scaler.step(opt)
            scaler.update()
        results.append((list(model.parameters()), scaler.get_scale()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("loss_scale", "message"),
    [
        (0, "positive number"),
        ("dynamc", "'dynamic'"),
        ({"windw": 5}, "window"),
        ({"style": "apex"}, "megatron"),
        ({"initial": 2, "min": 4}, "between them"),
    ],
    ids=str,
)
def test_a_bad_loss_scale_is_refused_with_the_fix(loss_scale, message):
    with pytest.raises(ValueError, match=message):
        optimizer(loss_scale)
