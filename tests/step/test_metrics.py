import math

import pytest
import torch

import schuss
from pointwise_rules import advance, every_rule
from support import (
    assert_same_bits,
    give_gradients,
    master_of,
    parameters_of,
    random_parameters,
    snapshot,
    twins_of,
)

SHAPES = [(), (17,), (3, 257), (65537,)]


def summary(key, tensor):
    x = tensor.detach().double()
    values = {"min": x.abs().min(), "max": x.abs().max(), "avg": x.mean(), "norm": x.norm()}
    return {f"{key}.{name}": value.item() for name, value in values.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_metrics_describe_the_values_before_clipping_and_update_as_float64_does(dtype, device):
    named = dict(zip("abcd", random_parameters(SHAPES, device, dtype), strict=True))
    opt = schuss.AdamW(named.items(), lr=0.01, max_grad_norm=1.0, metrics_every=1)
    for _ in range(3):
        give_gradients(list(named.values()))
        opt.step()
    named["c"].grad[:, -100:] = -0.0
    grads = torch.cat([p.grad.flatten() for p in named.values()]).double()
    expected = {
        "lr": 0.01,
        "skipped": 0,
        "skipped_steps": 0,
        "total_grad_norm": grads.norm().item(),
        "clipping_rate": 1,
        "num_zeros_in_grad": int((grads == 0).sum()),
    }
    for name, p in named.items():
        expected |= summary(f"grad/{name}", p.grad) | summary(f"param/{name}", master_of(opt, p))
        for moment in ("exp_avg", "exp_avg_sq"):
            expected |= summary(f"{moment}/{name}", opt.state[p][moment])
    opt.step()
    of_values = {key: value for key, value in opt.metrics().items() if not key.startswith("update/")}
    assert of_values == pytest.approx(expected, rel=2e-7, abs=1e-9)


def assert_update_norms(opt):
    """Beside the difference of the masters, which is itself good only to their last places."""
    params = parameters_of(opt)
    for _ in range(3):
        before = [master_of(opt, p).double() for p in params]
        give_gradients(params)
        advance(opt)
        metrics = opt.metrics()
        for number, (p, old) in enumerate(zip(params, before, strict=True)):
            moved, size = (master_of(opt, p) - old).norm().item(), old.norm().item()
            assert metrics[f"update/{number}.norm"] == pytest.approx(moved, rel=1e-6, abs=2**-23 * size)
            assert metrics[f"update/{number}.ratio"] == pytest.approx(moved / size, rel=1e-6, abs=2**-23)
    assert moved > 1e-5 * size


@every_rule
def test_the_update_norm_is_how_far_each_rule_moves_the_weights(rule, device):
    assert_update_norms(rule.make(random_parameters([(17,), (3, 257)], device), metrics_every=1))


@pytest.mark.parametrize(
    "options",
    [
        {"state_dtype": "int8"},
        {"caution": True, "cautious_wd": True, "ema_decay": 0.9},
        {"hyperball": True, "weight_decay": 0},
        {"rule": "muon"},
        {"rule": "shampoo"},
    ],
    ids=str,
)
def test_the_update_norm_covers_masters_modifiers_and_matrix_rules(options, device):
    params = random_parameters([(5, 17), (40, 130)], device, torch.bfloat16)
    assert_update_norms(
        schuss.Optimizer(params, **{"lr": 0.01, "weight_decay": 2, **options}, metrics_every=1)
    )


@pytest.mark.parametrize("lr", [1e-10, 1e-30])
def test_an_update_too_small_to_move_a_weight_is_still_measured(lr, device):
    (p,) = random_parameters([(70000,)], device)
    give_gradients([p])
    opt = schuss.SGD([p], lr=lr, metrics_every=1)
    opt.step()
    assert opt.metrics()["update/0.norm"] == pytest.approx(
        lr * p.grad.double().norm().item(), rel=2e-7, abs=0
    )


@pytest.mark.parametrize("exponent", [-140, -75, -65, -49, 0, 58, 64, 124])
def test_metrics_of_a_large_tensor_neither_overflow_nor_underflow(exponent, device):
    p = torch.nn.Parameter((1 + torch.rand(70000, device=device)) * 2.0**exponent)
    p.data[:1000] = 0
    p.grad = torch.zeros_like(p)
    expected = summary("param/0", p)
    opt = schuss.SGD([p], metrics_every=1)
    opt.step()
    assert {key: opt.metrics()[key] for key in expected} == pytest.approx(expected, rel=2e-7, abs=0)


def test_the_figures_of_a_small_example(device):
    p = torch.zeros(3, device=device, requires_grad=True)
    p.grad = torch.tensor([3.0, -4.0, 0.0], device=device)
    opt = schuss.Lion([("_fsdp_wrapped_module.block._fsdp_wrapped_module.w", p)], metrics_every=1)
    assert opt.metrics() == {}
    opt.step()
    metrics = opt.metrics()
    assert [metrics[f"grad/block.w.{key}"] for key in ("min", "max", "avg", "norm")] == [0, 4, -1 / 3, 5]
    assert metrics["num_zeros_in_grad"] == 1
    assert metrics["update_cos_sim"] == pytest.approx(0.989949)


def test_lions_cosine_equals_olmos(device, olmo_optim):
    params = random_parameters(SHAPES[:3], device)
    twins = twins_of(params)
    ours = schuss.Lion([{"params": params[:2]}, {"params": params[2:]}], metrics_every=1)
    theirs = olmo_optim.LionW([{"params": twins, "param_names": list("abc")}], record_update_metrics=True)
    for step in range(1, 5):
        give_gradients(params, twins)
        theirs.clip_grads_and_collect_metrics(step, device=torch.device("cpu"))
        theirs.step()
        ours.step()
        # OLMo forms the quotient only for a model under FSDP.
        cosine = theirs._update_total_dot_prod / (
            theirs._update_total_norm * theirs._signed_update_total_norm
        )
        assert ours.metrics()["update_cos_sim"] == pytest.approx(cosine.item(), rel=1e-5)


def test_metrics_come_on_every_nth_step_and_never_change_the_update(device):
    params = random_parameters(SHAPES, device)
    twins = [torch.nn.Parameter(p.detach().clone()) for p in params]
    watched = schuss.AdamW(params, max_grad_norm=1.0, metrics_every=3)
    unwatched = schuss.AdamW(twins, max_grad_norm=1.0)
    for step in range(1, 8):
        give_gradients(params, twins)
        watched.step()
        unwatched.step()
        assert ("grad/2.norm" in watched.metrics()) == (step % 3 == 0)
        assert unwatched.metrics().keys() == {
            "lr",
            "skipped",
            "skipped_steps",
            "total_grad_norm",
            "clipping_rate",
        }
    assert_same_bits(snapshot(watched), snapshot(unwatched))


def test_metrics_of_empty_spoilt_and_missing_gradients(device):
    named = dict(
        zip(["empty", "spoilt", "missing"], random_parameters([(0,), (300,), (3,)], device), strict=True)
    )
    give_gradients([named["empty"], named["spoilt"]])
    named["spoilt"].grad[7] = math.nan
    opt = schuss.SGD(named.items(), metrics_every=1, skip_nonfinite=True)
    with pytest.warns(RuntimeWarning, match="spoilt"):
        metrics = opt.step() or opt.metrics()
    keys = ("min", "max", "avg", "norm")
    assert [metrics[f"grad/empty.{key}"] for key in keys] == pytest.approx(
        [math.inf, 0, math.nan, 0], nan_ok=True
    )
    assert all(math.isnan(metrics[f"grad/spoilt.{key}"]) for key in keys)
    assert metrics["param/spoilt.norm"] == pytest.approx(named["spoilt"].double().norm().item())
    assert metrics["update/spoilt.norm"] == metrics["update/spoilt.ratio"] == 0
    assert not any("missing" in key for key in metrics)


def test_each_group_reports_its_rate(device):
    first, second = random_parameters([(3,), (3,)], device)
    opt = schuss.SGD([{"params": [first]}, {"params": [second], "lr": 0.5}], lr=0.25)
    give_gradients([first, second])
    opt.step()
    assert opt.metrics() == {"lr": 0.25, "lr/0": 0.25, "lr/1": 0.5, "skipped": 0, "skipped_steps": 0}
