"""The classes of torch.optim, and Lion, against their references, and against the formulas in float64."""

import copy
import inspect
import math
import warnings

import pytest
import torch

import formulas
import schuss
from support import assert_same_bits, give_gradients, random_parameters, twins_of

# Around a vector of 4, 8 and 16 elements, a tile and a chunk; then other numbers of dimensions.
SHAPES = [*[(n + d,) for n in (4, 8, 16, 256, 65536) for d in (-1, 0, 1)], (), (1,), (3, 5, 7), (0, 3)]
SMALL = [(), (17,), (3, 91)]
TORCH_NAMES = [
    *("SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "NAdam", "RAdam", "Adamax", "Adadelta", "ASGD", "Rprop")
]
FORMULAS = {name: getattr(formulas, name.lower().removesuffix("w")) for name in (*TORCH_NAMES, "Lion")}


@pytest.fixture(params=[25, pytest.param(100, marks=pytest.mark.slow)])
def steps(request):
    return request.param


def plain(value):
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value


def assert_follows(name, options, shapes, device, reference, steps=100):
    """`reference` is an optimizer class, or None for the formula in float64."""
    params = random_parameters(shapes, device)
    ours = getattr(schuss, name)(params, **options)
    numbers = {key: plain(value) for key, value in options.items() if key != "capturable"}
    if reference is None:
        theirs = formulas.Reference(FORMULAS[name], params, {"weight_decay": 0, **ours.defaults, **numbers})
        twins = theirs.params
    else:
        twins = twins_of(params)
        theirs = reference(twins, **numbers, **({} if name == "Lion" else {"foreach": False}))
    sign = -1 if reference is None and options.get("maximize") else 1
    # Drawing a gradient would take longer than the steps, so each is a window on one draw.
    noise = torch.randn(max(p.numel() for p in params) + steps)
    settled = [torch.ones(p.shape, dtype=torch.bool) for p in params]
    for step in range(steps):
        for p, twin, sure in zip(params, twins, settled, strict=True):
            grad = noise[step : step + p.numel()].view(p.shape) / (1 + step / 10)
            p.grad, twin.grad = grad.to(device), sign * grad.to(twin.dtype)
            if name == "Lion" and step > 0:
                # Where the update is within rounding of zero, either sign is right.
                update = grad.lerp(ours.state[p]["exp_avg"].cpu(), ours.defaults["betas"][0])
                sure &= update.abs() > 1e-6
        ours.step()
        theirs.step()

    # The decay factor is rounded to fp32, an error of up to 6e-8 that adds up over the steps. The other
    # roundings mostly cancel.
    tolerance = {"rtol": steps * 6e-8, "atol": 2e-6, "check_dtype": False, "check_device": False}
    if name == "ASGD" and reference is None:
        # Its factor of 1 - 1e-6 rounds a weight the same way at each step, which adds up too.
        tolerance["rtol"] += steps * 3e-8
    assert sum(int(sure.sum()) for sure in settled) > 0.99 * sum(p.numel() for p in params)
    for p, twin, sure in zip(params, twins, settled, strict=True):
        torch.testing.assert_close(p.detach().cpu()[sure], twin.detach()[sure], **tolerance)
        if reference is not None:
            torch.testing.assert_close(
                ours.state[p], {"step": torch.tensor(steps), **theirs.state[twin]}, **tolerance
            )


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
def test_a_rule_follows_float64_at_every_size(name, options, device, steps):
    assert_follows(name, options, SHAPES, device, None, steps)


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


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_every_configuration_that_torch_tests_gives_its_result(name, device, steps, optim_db):
    # Those for CUDA are the others, and some with tensors as options.
    cases = optim_db[name].optim_inputs_func(device="cuda")
    assert len(cases) >= 5
    for case in cases:
        assert_follows(name, case.kwargs, SMALL, device, getattr(torch.optim, name), steps)
        assert_follows(name, case.kwargs, SMALL, device, None, steps)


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


@pytest.mark.parametrize("name", TORCH_NAMES[3:])
def test_a_run_passes_from_torch_to_schuss_and_back_under_a_scheduler(name, device, optim_db):
    for case in optim_db[name].optim_inputs_func(device="cpu"):
        params = random_parameters(SMALL)
        steady = getattr(torch.optim, name)(twins := twins_of(params), **copy.deepcopy(case.kwargs))
        saved = copy.deepcopy(steady.state_dict())
        for package, where in (
            (schuss, device),
            (torch.optim, "cpu"),
            (schuss, device),
            (torch.optim, "cpu"),
        ):
            params = [torch.nn.Parameter(p.detach().to(where)) for p in params]
            opt = getattr(package, name)(params)
            opt.load_state_dict(saved)
            for _ in range(3):
                give_gradients(params, twins)
                for each in (opt, steady):
                    each.step()
                    each.param_groups[0]["lr"] *= 0.9
            saved = opt.state_dict()
        torch.testing.assert_close(params, twins)
        torch.testing.assert_close(saved["state"], steady.state_dict()["state"])


def test_every_class_of_torch_is_there_or_refused_by_name(optim_db):
    lacking = optim_db.keys() - set(schuss.__all__)
    assert lacking == {"LBFGS", "SparseAdam"}
    for name in lacking:
        with pytest.raises(ValueError, match=f"Use torch.optim.{name}"):
            schuss.Optimizer(random_parameters(SMALL), name)
        with pytest.raises(AttributeError, match=f"Use torch.optim.{name}"):
            getattr(schuss, name)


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
