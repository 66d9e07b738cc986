"""SGD, Adam, AdamW and Lion against their references, and against the formulas in float64."""

import inspect
import math
import warnings

import pytest
import torch

import schuss
from support import assert_same_bits, parameters_of, random_parameters, twins_of

STEPS = 100
# Around a vector of 4, 8 and 16 elements, a tile and a chunk; then other numbers of dimensions.
SHAPES = [*[(n + d,) for n in (4, 8, 16, 256, 65536) for d in (-1, 0, 1)], (), (1,), (3, 5, 7), (0, 3)]
SMALL = [(), (17,), (3, 91)]


def sgd(p, g, state, t, o):
    d = g + o["weight_decay"] * p
    if mu := o["momentum"]:
        b = state["momentum_buffer"] = (
            d if t == 1 else mu * state["momentum_buffer"] + (1 - o["dampening"]) * d
        )
        d = d + mu * b if o["nesterov"] else b
    return p - o["lr"] * d


def adam(p, g, state, t, o):
    beta1, beta2 = o["betas"]
    if o["decoupled_weight_decay"]:
        p = p * (1 - o["lr"] * o["weight_decay"])
    else:
        g = g + o["weight_decay"] * p
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g * g
    if o["amsgrad"]:
        v = state["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", v), v)
    return p - o["lr"] * (m / (1 - beta1**t)) / ((v / (1 - beta2**t)).sqrt() + o["eps"])


def lion(p, g, state, t, o):
    beta1, beta2 = o["betas"]
    m = state.get("exp_avg", 0)
    state["exp_avg"] = beta2 * m + (1 - beta2) * g
    return p * (1 - o["lr"] * o["weight_decay"]) - o["lr"] * (beta1 * m + (1 - beta1) * g).sign()


FORMULAS = {"SGD": sgd, "Adam": adam, "AdamW": adam, "Lion": lion}


class Float64(torch.optim.Optimizer):
    def __init__(self, params, formula, options):
        super().__init__(params, options)
        self.formula, self.t = formula, 0

    @torch.no_grad()
    def step(self):
        self.t += 1
        (group,) = self.param_groups
        for p in group["params"]:
            grad = -p.grad if group.get("maximize") else p.grad
            p.copy_(self.formula(p, grad, self.state[p], self.t, group))


def plain(value):
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def assert_follows(name, options, shapes, device, reference):
    """`reference` is an optimizer class, or None for the formula in float64."""
    params = random_parameters(shapes, device)
    ours = getattr(schuss, name)(params, **options)
    numbers = {key: plain(value) for key, value in options.items() if key != "capturable"}
    if reference is None:
        theirs = Float64(twins_of(params, torch.float64), FORMULAS[name], {**ours.defaults, **numbers})
    else:
        theirs = reference(twins_of(params), **numbers, **({} if name == "Lion" else {"foreach": False}))
    pairs = list(zip(params, parameters_of(theirs), strict=True))
    # Drawing a gradient would take longer than the steps, so each is a window on one draw.
    noise = torch.randn(max(p.numel() for p in params) + STEPS)
    # Where the signed quantity of Lion is within rounding of zero, either sign is right.
    settled = [torch.ones(p.shape, dtype=torch.bool) for p in params]
    for step in range(STEPS):
        for (p, q), sure in zip(pairs, settled, strict=True):
            grad = noise[step : step + p.numel()].view(p.shape) / (1 + step / 10)
            p.grad, q.grad = grad.to(device), grad.to(q.dtype, copy=True)
            if name == "Lion":
                sure &= (
                    torch.lerp(
                        q.grad, theirs.state[q].get("exp_avg", q.grad), ours.defaults["betas"][0]
                    ).abs()
                    > 1e-6
                )
        ours.step()
        theirs.step()

    # Each step rounds a weight at most twice, to 6e-8 of its value, and a decay factor once. Only the last
    # of these adds up over the steps.
    tolerance = {"rtol": STEPS * 6e-8, "atol": 2e-6, "check_dtype": False, "check_device": False}
    assert sum(int(sure.sum()) for sure in settled) > 0.99 * sum(p.numel() for p in params)
    for (p, q), sure in zip(pairs, settled, strict=True):
        torch.testing.assert_close(p.detach().cpu()[sure], q.detach()[sure], **tolerance)
        assert ours.state[p].keys() == {"step", *theirs.state[q]}
        assert ours.state[p]["step"] == STEPS
        for key, value in theirs.state[q].items():
            torch.testing.assert_close(ours.state[p][key], value, **tolerance)


CASES = [
    ("SGD", {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.1, "betas": (0.9, 0.95)}),
    ("Lion", {"lr": 0.01, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_rule_follows_its_reference_at_every_size(name, options, device, request):
    reference = request.getfixturevalue("olmo_optim").LionW if name == "Lion" else getattr(torch.optim, name)
    assert_follows(name, options, SHAPES, device, reference)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_rule_follows_float64_at_every_size(name, options, device):
    assert_follows(name, options, SHAPES, device, None)


@pytest.mark.parametrize("betas", [(0.95, 0.98), (0.0, 0.0), (0.5, 1.0)])
def test_lion_follows_its_references_with_other_betas(betas, device, olmo_optim):
    assert_follows("Lion", {"betas": betas}, SMALL, device, olmo_optim.LionW)
    assert_follows("Lion", {"betas": betas}, SMALL, device, None)


def test_lion_does_not_move_a_weight_whose_update_is_zero(device):
    p = torch.ones(2, device=device, requires_grad=True)
    p.grad = torch.tensor([0.0, -0.0], device=device)
    schuss.Lion([p], lr=0.1).step()
    assert p.tolist() == [1, 1]


@pytest.fixture(scope="module")
def optim_db():
    """torch's own test inputs, by class name."""
    with pytest.MonkeyPatch.context() as patch:
        # The import would otherwise freeze torch's global flags for all later tests.
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        module = pytest.importorskip("torch.testing._internal.common_optimizers")
    return {entry.optim_cls.__name__: entry for entry in module.optim_db}


TORCH_NAMES = ["SGD", "Adam", "AdamW"]


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_every_configuration_that_torch_tests_gives_its_result(name, device, optim_db):
    cases = optim_db[name].optim_inputs_func(device=device)
    assert len(cases) >= 5
    for case in cases:
        assert_follows(name, case.kwargs, SMALL, device, getattr(torch.optim, name))
        assert_follows(name, case.kwargs, SMALL, device, None)


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_what_torch_refuses_is_refused(name, optim_db):
    cases = optim_db[name].optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert len(cases) >= 7
    for case in cases:
        params, options = case.optimizer_error_input.params, case.optimizer_error_input.kwargs
        if params is None:
            params = random_parameters(SMALL)
        if "foreach" in options or "both floats or both Tensors" in case.error_regex:
            # Limits of torch's implementation, not of the rule.
            assert_follows(name, {k: v for k, v in options.items() if k != "foreach"}, SMALL, "cpu", None)
            continue
        # A bad option is named in our own words.
        message = "|".join(f"'{key}" for key in options) or case.error_regex
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with pytest.raises(case.error_type, match=message):
                getattr(schuss, name)(params, **options)


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_the_arguments_and_their_defaults_are_torchs(name):
    def arguments(cls):
        found = inspect.signature(cls).parameters.values()
        return [(a.name, a.kind, a.default) for a in found if a.kind != a.VAR_KEYWORD]

    ours, theirs = getattr(schuss, name), getattr(torch.optim, name)
    assert arguments(ours) == arguments(theirs)
    assert ours(random_parameters(SMALL)).defaults == theirs(random_parameters(SMALL)).defaults


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_equal_elements_stay_equal_wherever_they_lie(name, options, dtype, device):
    sizes = [*range(1, 131), 255, 256, 257, 65535, 65536, 65537]
    params = [torch.full((n,), 0.75, dtype=dtype, device=device, requires_grad=True) for n in sizes]
    for p in params:
        p.grad = torch.full_like(p, 0.5)
    opt = getattr(schuss, name)(params, **options)
    opt.step()
    opt.step()
    weights = torch.cat(params).detach()
    assert not math.isclose(weights[0], 0.75)
    assert_same_bits(weights, weights[0].expand_as(weights))
