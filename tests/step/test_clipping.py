"""Clipping, and the skipping of steps whose gradients are not finite."""

import math
import warnings

import pytest
import torch

import schuss
from support import assert_near, assert_same_bits, give_gradients, random_parameters, snapshot, twins_of

SHAPES = [(5,), (3, 257), ()]
RULES = [("SGD", {"momentum": 0.9, "dampening": 0.5}), ("Adam", {}), ("AdamW", {}), ("Lion", {})]


class Probe:
    """Shows the gradient that reaches the rule: from zero, SGD at a rate of 1 arrives at its negative."""

    def __init__(self, size, device, **options):
        self.p = torch.zeros(size, device=device, requires_grad=True)
        self.p.grad_dtype = None
        self.opt = schuss.SGD([("w", self.p)], lr=1.0, **options)

    def applied(self, grad, dtype=torch.float32):
        self.p.data.zero_()
        self.p.grad = None if grad is None else torch.tensor(grad, dtype=dtype, device=self.p.device)
        self.opt.step()
        return (-self.p).tolist()


@pytest.mark.parametrize(
    ("limit", "grad", "expected", "rate"),
    [
        (1.0, [3.0, 4.0], [0.5999999, 0.7999998], 1),
        (1.0, [0.6, 0.8], [0.5999994, 0.7999992], 1),
        (1e-6, [3e-6, 4e-6], [5e-7, 6.666667e-7], 1),
        (1.0, [0.3, 0.4], [0.3, 0.4], 0),
        (math.inf, [3.0, 4.0], [3.0, 4.0], 0),
    ],
)
def test_the_clip_factor_is_the_limit_over_the_norm_plus_a_millionth(limit, grad, expected, rate, device):
    probe = Probe(2, device, max_grad_norm=limit)
    assert probe.applied(grad) == pytest.approx(expected, rel=2e-7, abs=0)
    assert probe.opt.metrics()["total_grad_norm"] == pytest.approx(math.hypot(*grad), rel=1e-7)
    assert probe.opt.metrics()["clipping_rate"] == rate


@pytest.mark.parametrize(
    ("option", "limit", "clip"),
    [
        ("max_grad_norm", 20.0, torch.nn.utils.clip_grad_norm_),
        ("max_grad_value", 0.5, torch.nn.utils.clip_grad_value_),
    ],
)
def test_clipping_equals_torchs_and_leaves_the_gradients_alone(option, limit, clip, device):
    params = random_parameters(SHAPES, device)
    twins = twins_of(params)
    options = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1, "maximize": True}
    ours, theirs = schuss.SGD(params, **options, **{option: limit}), torch.optim.SGD(twins, **options)
    for scale in (0.1, 1, 10, 0.5, 3):
        give_gradients(params, twins, scale=scale)
        ours.step()
        for p, twin in zip(params, twins, strict=True):
            assert_same_bits(p.grad, twin.grad)
        clip(twins, limit)
        theirs.step()
    assert_near(params, twins)


def test_each_group_has_its_own_threshold_for_the_norm_of_all(device):
    params = [torch.zeros((), device=device, requires_grad=True) for _ in range(3)]
    for p, grad in zip(params, (3.0, 4.0, 12.0), strict=True):
        p.grad = torch.full_like(p, grad)
    groups = [{"params": p, "max_grad_norm": limit} for p, limit in zip(params, (1.3, 26, None), strict=True)]
    opt = schuss.SGD(groups, lr=1.0)
    opt.step()
    assert [-p.item() for p in params] == pytest.approx([0.3, 4, 12])
    assert opt.metrics()["total_grad_norm"] == 13
    assert opt.metrics()["clipping_rate"] == 0.5


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.float16, 5000), (torch.float32, 1e20), (torch.bfloat16, 1e20), (torch.float32, 1e36)],
)
def test_the_norm_of_huge_finite_gradients_does_not_overflow(dtype, value, device):
    probe = Probe(1031, device, max_grad_norm=1.0)
    assert math.hypot(*probe.applied([value] * 1031, dtype)) == pytest.approx(1, rel=1e-6)
    assert probe.opt.metrics()["total_grad_norm"] == pytest.approx(
        probe.p.grad.double().norm().item(), rel=1e-12
    )
    assert not probe.opt.metrics()["skipped"]


@pytest.mark.parametrize(
    ("norms", "clipped", "averages"),
    [
        ([8, 2, 10, 1], [8, 2, 3, 1], [8, 2, 2.05, 1.9975]),
        ([0, 0, 10, 10], [0, 0, 10, 10], [0, 0, 10, 10]),
    ],
)
def test_adaptive_clipping_holds_a_tensor_near_its_recent_norm(norms, clipped, averages, device):
    # The global threshold would bind, but the ratio takes precedence.
    probe = Probe(1, device, max_grad_norm_ratio=1.5, grad_norm_beta=0.95, max_grad_norm=0.1, metrics_every=1)
    for norm, expected, average in zip(norms, clipped, averages, strict=True):
        assert probe.applied([norm]) == pytest.approx([expected])
        assert probe.opt.metrics()["grad_norm_exp_avg/w"] == pytest.approx(average)


def test_a_missing_gradient_leaves_the_running_norm_alone(device):
    probe = Probe(1, device, max_grad_norm_ratio=1.5)
    assert [probe.applied(grad)[0] for grad in ([8], [2], None, [10])] == pytest.approx([8, 2, 0, 3])


@pytest.mark.parametrize("clipping", [{"max_grad_norm": 20.0}, {"max_grad_norm_ratio": 1.2}])
def test_clipping_and_its_metrics_equal_olmos(clipping, device, olmo_optim):
    params = random_parameters(SHAPES, device)
    twins = twins_of(params)
    options = {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.1}
    ours = schuss.AdamW(zip("abc", params, strict=True), **options, **clipping, metrics_every=1)
    theirs = olmo_optim.AdamW([{"params": twins, "param_names": list("abc"), **clipping}], **options)
    for step, scale in enumerate((3, 0.5, 1, 0.3, 10, 0.1), start=1):
        give_gradients(params, twins, scale=scale)
        metrics = theirs.clip_grads_and_collect_metrics(step, device=torch.device("cpu"))
        theirs.step()
        ours.step()
        if step > 1:  # Before that, OLMo has no moments to describe.
            found = {key: ours.metrics().get(key) for key in metrics}
            assert found == pytest.approx({key: float(v) for key, v in metrics.items()}, rel=1e-5, abs=1e-7)
    assert_near(params, twins)


def test_clipping_by_value_keeps_nan_where_skipping_is_off(device):
    probe = Probe(5, device, max_grad_value=1.0, skip_nonfinite=False)
    applied = probe.applied([3, -0.5, -4, math.inf, math.nan])
    assert applied == pytest.approx([1, -0.5, -1, 1, math.nan], nan_ok=True)


def step_and_expect_a_skip(opt, culprit):
    before = snapshot(opt)
    with pytest.warns(RuntimeWarning, match=f"skipped a step.*{culprit} is not finite") as caught:  # noqa: PT031
        opt.step()
        assert opt.metrics()["skipped"] == 1  # A GPU may report only now.
    assert len(caught) == 1
    after = snapshot(opt)
    assert_same_bits({key: after[key] for key in before}, before)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "options",
    [{"skip_nonfinite": True}, {"max_grad_norm": 1}, {"max_grad_norm_ratio": 2}, {"max_grad_value": 1}],
    ids=str,
)
def test_a_skipped_step_changes_no_bit_and_names_the_first_bad_parameter(options, bad, device):
    params = random_parameters(SHAPES, device, torch.bfloat16)
    opt = schuss.AdamW(zip(["bias", "weight", "gain"], params, strict=True), **options)
    for _ in range(3):
        give_gradients(params)
        opt.step()
    params[1].grad[-1, -1] = bad
    params[2].grad.fill_(bad)
    step_and_expect_a_skip(opt, 'parameter "weight"')


@pytest.mark.parametrize("skipped", [0, 50])
@pytest.mark.parametrize(("name", "options"), RULES)
def test_a_run_with_a_skip_equals_one_that_never_saw_that_batch(name, options, skipped, device):
    params = random_parameters(SHAPES, device)
    twins = [torch.nn.Parameter(p.detach().clone()) for p in params]
    guarded = getattr(schuss, name)(params, weight_decay=0.1, skip_nonfinite=True, **options)
    unguarded = getattr(schuss, name)(twins, weight_decay=0.1, **options)
    for step in range(53):
        give_gradients(params, twins)
        if step == skipped:
            params[2].grad.fill_(math.inf)
            step_and_expect_a_skip(guarded, "parameter 2")
            continue
        guarded.step()
        unguarded.step()
    assert guarded.state[params[0]]["step"] == 52
    assert_same_bits(snapshot(guarded), snapshot(unguarded))


@pytest.mark.parametrize(
    "options", [{}, {"metrics_every": 1}, {"max_grad_norm": 1, "skip_nonfinite": False}], ids=str
)
def test_without_skipping_nan_reaches_the_weights_as_in_torch(options, device):
    probe = Probe(2, device, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first, second = probe.applied([math.nan, 1.0])
        assert probe.opt.metrics()["skipped"] == 0
    assert math.isnan(first)
    assert math.isnan(second) if "max_grad_norm" in options else second == 1


@pytest.mark.filterwarnings("ignore:schuss skipped")
def test_a_schedule_waits_while_steps_are_skipped(device):
    schedule = {"name": "linear", "warmup_steps": 4, "total_steps": 12}
    probe = Probe(1, device, skip_nonfinite=True, schedule=schedule)
    seen = []
    for grad in (1, math.inf, math.nan, 1, 1, 1):
        seen.append((probe.applied([grad])[0], probe.opt.metrics()["skipped"]))
    assert seen == [(0, 0), (0, 1), (0, 1), (0.25, 0), (0.5, 0), (0.75, 0)]
