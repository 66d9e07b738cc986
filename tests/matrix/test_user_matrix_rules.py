"""`@schuss.matrix_rule` in one process, against the same functions run eagerly in float64."""

import copy
import io
import random
from pathlib import Path

import pytest
import torch
from matrix_rules import LARGE, RATES, SHAPES, assert_same_course, error, parameters, run
from torch import nn

import schuss
from own_rules import Eager, example
from support import assert_same_bits, master_of, parameters_of, snapshot
from user_matrix_rules import KINDS, two_sided


def make(params, rule="two_sided", **options):
    return schuss.Optimizer(params, rule, **{**RATES, **options})


def run_eagerly_too(opt, function, kinds, steps, **options):
    eager = Eager(parameters_of(opt), function, kinds, **RATES, **options)
    for step in range(steps):
        eager.step(parameters_of(run(opt, [step])))
    return eager


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_takes_the_steps_of_the_function_run_eagerly(dtype, device):
    opt = make(parameters(device, dtype=dtype), frequency=3)
    eager = run_eagerly_too(opt, two_sided, KINDS, 7, frequency=3)

    for p, start, weight, s in zip(
        parameters_of(opt), parameters("cpu"), eager.weights, eager.states, strict=True
    ):
        assert error(master_of(opt, p), weight, start) < 1e-5
        for name, expected in vars(s).items():
            assert opt.state[p][name].shape == torch.as_tensor(expected).shape
            assert error(opt.state[p][name], expected) < 1e-5, name


@pytest.mark.parametrize("seed", range(6))
def test_random_functions_equal_themselves_run_eagerly(seed):
    rng = random.Random(seed)
    forms = [
        lambda x, y: x @ y.T @ x / x.numel(),
        lambda x, y: x / (y.norm(dim=1, keepdim=True) + 1),
        lambda x, y: x.clone().lerp_(y, 0.25),
        lambda x, y: (x + y.mean(0)).tanh(),
        lambda x, y: x if y.sum() > 0 else x.flip(0),
        lambda x, y: torch.linalg.solve(y @ y.T + torch.eye(len(y), dtype=y.dtype), x),
    ]
    chosen = [(rng.choice(forms), rng.randrange(4 + i), rng.randrange(4 + i)) for i in range(6)]

    @schuss.matrix_rule(a="signed", z="weight")
    def drawn(g, p, s, t):
        values = [g, p, s.a, s.z]
        for form, first, second in chosen:
            values.append(form(values[first], values[second]))
        s.a, s.z = (g + values[-2].tanh()) / 2, s.z - values[-3].tanh() / t
        return values[-1].tanh() + s.a

    shape = (rng.randint(1, 9), rng.randint(1, 9))
    (p,), (start,) = (parameters("cpu", [shape]) for _ in range(2))
    (weight,) = run_eagerly_too(make([p], "drawn"), drawn, {"a": "signed", "z": "weight"}, 4).weights
    assert error(p, weight, start) < 1e-4


@schuss.matrix_rule(momentum="signed")
def own_muon(g, p, s, t, *, momentum=0.95, ns_steps=5):
    s.momentum.lerp_(g, 1 - momentum)
    x = g.lerp_(s.momentum, momentum)
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(ns_steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x * max(1, g.shape[0] / g.shape[1]) ** 0.5


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 1.0, "maximize": True},
        {"caution": True, "cautious_wd": True, "ema_decay": 0.5},
        {"hyperball": True, "weight_decay": 0},
        {"momentum_schedule": {"shape": "linear", "start": 0.5, "end": 0.9, "length": 4}},
        {"schedule": {"name": "linear", "total_steps": 9}, "corrected_weight_decay": True},
        {"offload": True, "ns_steps": "3"},
        {"flatten": False, "num_heads": 2, "transposed": True},
        {"flatten": True, "split_sizes": [2, 4]},
    ],
    ids=lambda options: "-".join(options),
)
def test_muon_written_as_a_function_is_muon_under_the_engines_options(options, device):
    shapes = [(6, 4), (6, 3, 8)] if "flatten" in options else SHAPES
    opt = run(make(parameters(device, shapes), "own_muon", **options), range(5))
    muon = run(make(parameters(device, shapes), "muon", ns_dtype="fp32", **options), range(5))

    assert_same_course(opt, muon)


def test_it_is_a_rule_in_groups_recipes_plans_and_backward():
    def net():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 5), nn.LayerNorm(5), nn.Linear(5, 9))

    recipe, models = {"rule": "two_sided", **RATES, "frequency": "2"}, [net() for _ in range(3)]
    others = [p for p in models[2].parameters() if p is not models[2][1].weight]
    planned = schuss.plan(models[0], recipe)
    built = schuss.build(models[0], recipe)
    groups = [{"params": [models[2][1].weight], "rule": "two_sided", "frequency": 2}, {"params": others}]
    opts = [built, schuss.build(models[1], recipe, in_backward=True), schuss.AdamW(groups, **RATES)]
    for model, opt in zip(models, opts, strict=True):
        model(torch.arange(9)).square().mean().backward()
        opt.step()

    assert_same_bits(models[1].state_dict(), models[0].state_dict())
    assert_same_bits(models[2][1].weight, models[0][1].weight)
    held = [entry for entries in built.state.values() for entry in entries.values()]
    assert planned.state_bytes == sum(entry.numel() * 4 for entry in held)


def test_options_arrive_as_written_with_this_steps_values():
    seen = []

    @schuss.matrix_rule
    def listens(g, p, s, t, *, lr=0.5, rank=2, gain=1, side="left", cap=None, betas=(0.9, 0.99), on=False):
        seen.append((t, lr, rank, gain, side, cap, betas, on))
        return g

    given = {"rank": "4", "gain": 0.5, "side": "right", "cap": 3, "betas": [0.5, "0.75"], "on": "true"}
    schedule = {"shape": "linear", "start": 0.25, "end": 0.75, "length": 2}
    opt = schuss.Optimizer(parameters("cpu", SHAPES[:1]), "listens", **given, beta2_schedule=schedule)
    run(opt, [0]).param_groups[0].update(lr=0.25, cap=None)
    run(opt, [1])

    expected = [
        (1, 0.5, 4, 0.5, "right", 3, (0.5, 0.25), True),
        (2, 0.25, 4, 0.5, "right", None, (0.5, 0.5), True),
    ]
    assert repr(seen) == repr(expected)
    for options, message in (
        ({"side": 3}, "'side'"),
        ({"ranks": 1}, "'rank'"),
        ({"capturable": True}, "CUDA graph"),
    ):
        with pytest.raises(ValueError, match=message):
            schuss.Optimizer(parameters("cpu"), "listens", **options)


def test_a_skipped_step_does_not_call_the_function(device):
    opt = run(make(parameters(device), skip_nonfinite=True), range(2))
    before = snapshot(opt)
    with pytest.warns(RuntimeWarning, match="skipped"):
        run(opt, [2], lambda grad: grad / 0).metrics()

    assert_same_bits(snapshot(opt), before)


@schuss.matrix_rule(noise="signed", order="signed")
def noisy(g, p, s, t):
    s.noise = torch.randn(3, dtype=torch.float64, device=g.device)
    s.order = g.norm(dim=1).argsort() if t == 1 else s.order.roll(1)
    return g[s.order] * s.noise.sum().float()


@pytest.mark.parametrize("rule", ["two_sided", "noisy"])
@pytest.mark.parametrize("state_dtype", ["fp32", "int8"])
def test_a_run_resumes_exactly_and_leaves_torchs_random_numbers_alone(rule, state_dtype, device):
    options = {"flatten": False, "split_sizes": [8, 32], "state_dtype": state_dtype}
    opt = run(make(parameters(device, [(2, 40, 130), (40, 5)]), rule, **options), range(3))
    file = io.BytesIO()
    torch.save(opt.state_dict(), file)
    file.seek(0)
    resumed = make(copy.deepcopy(parameters_of(opt)), rule, **options)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    generator = torch.get_rng_state()

    run(opt, range(3, 6))
    assert_same_bits(torch.get_rng_state(), generator)
    torch.manual_seed(5)
    assert_same_bits(snapshot(run(resumed, range(3, 6))), snapshot(opt))


@pytest.mark.parametrize(
    ("saved_shape", "shape", "options", "message"),
    [
        ((4, 5), (5, 4), {}, r"'momentum' has the shape \(4, 5\) where a first step leaves \(5, 4\)"),
        ((40, 130), (40, 120), {"state_dtype": "int8"}, r"'right' has the shape \(130, 130\)"),
        ((3, 4, 5), (2, 4, 5), {"flatten": False}, "must be a stack of 2"),
        ((2, 6, 5), (2, 6, 4), {"flatten": False, "split_sizes": [2, 4]}, "'part0_slow' has the shape"),
    ],
)
def test_the_checkpoint_of_another_shape_is_refused_at_the_load(saved_shape, shape, options, message):
    saved, opt = (
        run(make(parameters("cpu", [(6, 3), size]), **options), range(steps))
        for size, steps in ((saved_shape, 3), (shape, 2))
    )
    before = snapshot(opt)

    with pytest.raises(ValueError, match=message) as raised:
        opt.load_state_dict(saved.state_dict())
    assert "parameter 1" in str(raised.value)
    assert_same_bits(snapshot(opt), before)


@pytest.mark.parametrize("state_dtype", ["fp32", "int8"])
def test_state_that_grows_from_step_to_step_still_loads(state_dtype):
    @schuss.matrix_rule(history="signed")
    def growing(g, p, s, t):
        s.history = g[None] if t == 1 else torch.cat([s.history, g[None]])
        assert len(s.history) == t
        return s.history.mean(0)

    options = {"flatten": False, "state_dtype": state_dtype}
    opt = run(make(parameters("cpu", [(2, 40, 130), (4, 5)]), "growing", **options), range(3))
    resumed = make(copy.deepcopy(parameters_of(opt)), "growing", **options)
    resumed.load_state_dict(opt.state_dict())

    assert_same_bits(snapshot(run(resumed, [3])), snapshot(run(opt, [3])))


def test_a_scripts_variable_with_the_name_of_an_attribute_is_no_part_of_the_rule(monkeypatch):
    """Ranks compare the rule, and each has its own `rank`."""

    def ranked(g, p, s, t):
        return g + s.rank

    monkeypatch.setitem(globals(), "rank", 0)
    opt = run(make(parameters("cpu"), schuss.matrix_rule(rank="signed")(ranked).__name__), [0])
    monkeypatch.setitem(globals(), "rank", 1)
    schuss.matrix_rule(rank="signed")(ranked)

    assert run(opt, [1]).state[parameters_of(opt)[0]]["step"] == 2


def test_random_numbers_differ_between_steps_and_matrices():
    opt, drawn = make(parameters("cpu", [(2, 3, 3), (3, 3)]), "noisy", flatten=False), []
    for step in range(2):
        drawn += [entries["noise"].flatten() for entries in run(opt, [step]).state.values()]

    assert len(torch.cat(drawn).unique()) == 18


@pytest.mark.parametrize(("narrow", "dtype"), [("int8", torch.uint8), ("bf16", torch.bfloat16)])
def test_narrow_state_stays_near_fp32s_and_converts_on_loading(narrow, dtype, device):
    opt, wide = (
        run(make(parameters(device, LARGE), state_dtype=kind), range(6)) for kind in (narrow, "fp32")
    )
    state, converted = opt.state[parameters_of(opt)[0]], make(parameters(device, LARGE))
    converted.load_state_dict(opt.state_dict())

    assert [state[name].dtype for name in ("momentum", "right", "slow")] == [dtype, dtype, torch.float32]
    assert_same_course(opt, wide, 2**-4 if narrow == "int8" else 2**-7)
    assert 0 < error(snapshot(converted)["0.right"], snapshot(wide)["0.right"]) < 2**-4
    assert_same_bits(opt.plain_state_dict()["state"][0]["right"], snapshot(converted)["0.right"])


def test_a_function_that_raises_leaves_its_parameter_and_lets_the_others_step(device):
    kept, broken = [], [True]

    @schuss.matrix_rule(total="signed")
    def fragile(g, p, s, t):
        kept.append(g)
        s.total += g * t
        return s.total * (1 / (0 if broken and g.shape == SHAPES[1] else 1))

    opt = make(zip("abc", parameters(device), strict=True), "fragile", weight_decay=0)
    line = fragile.__code__.co_firstlineno + 4
    with pytest.raises(ZeroDivisionError, match=rf'{Path(__file__).name}:{line}: .*\'fragile\'.*"b"'):
        run(opt, [0])
    broken.clear()
    a, b, c = parameters_of(opt)

    assert list(map(torch.equal, (a, b, c), parameters(device))) == [False, True, False]
    assert [int(opt.state[p]["step"]) for p in (a, b, c)] == [1, 0, 1]
    opt.step()
    assert_same_bits(opt.state[b]["total"], b.grad)
    assert all(any(torch.equal(g, p.grad) for p in (a, b, c)) for g in kept)


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        (lambda g, s: s.other, AttributeError, "'other' is not declared"),
        (lambda g, s: setattr(s, "other", g), AttributeError, "'other' is not declared"),
        (lambda g, s: setattr(s, "m", [g]), TypeError, "'m' is set to a list"),
        (lambda g, s: None, TypeError, "returns NoneType"),
        (lambda g, s: g[0], TypeError, r"returns torch.float32 of shape \(4,\)"),
        (lambda g, s: setattr(s, "m", g[: int(g[0, 0])]) or g, ValueError, "'m' differs in shape"),
    ],
)
def test_a_mistake_is_reported_with_the_users_file(body, kind, message):
    @schuss.matrix_rule(m="signed")
    def mistaken(g, p, s, t):
        return body(g, s)

    (p,) = parameters("cpu", [(2, 3, 4)])
    p.grad = torch.arange(24.0).view(2, 3, 4)
    with pytest.raises(kind, match=rf"{Path(__file__).name}:\d+: .*{message}"):
        make([p], "mistaken", flatten=False).step()


def test_what_cannot_be_a_rule_or_its_parameter_is_refused_at_once():
    def cut(g, p, s, t, *, num_heads=1):
        return g

    def muon(g, p, s, t):
        return g

    for function, kinds, message in (
        (cut, {}, "'num_heads'"),
        (muon, {}, "built-in"),
        (muon, {"step": "signed"}, "'step'"),
    ):
        with pytest.raises(ValueError, match=rf"{Path(__file__).name}:\d+: .*{message}"):
            schuss.matrix_rule(**kinds)(function)
    with pytest.raises(ValueError, match="needs matrices"):
        make(parameters("cpu", [(5,)]))
    with pytest.raises(ValueError, match="has to be registered"):
        schuss.plan(nn.Linear(2, 2), {"rule": "never_defined"})


@pytest.mark.parametrize(
    "options",
    [{}, {"scale_type": "tensor", "rank": 1, "scale": 128.0}, {"proj": "svd", "update_proj_gap": 9}],
)
def test_the_apollo_example_equals_its_package(options, monkeypatch):
    package = pytest.importorskip("apollo_torch")
    example("apollo")
    options = {
        "rank": 3,
        "update_proj_gap": 3,
        "proj": "random",
        "scale_type": "channel",
        "scale": 1.0,
        **options,
    }
    shapes, drawn = [(9, 5), (5, 9), (6, 6)], []
    ours = make(parameters("cpu", shapes), "apollo", **options)
    group = {"params": parameters("cpu", shapes), "proj_type": "std", **options}
    theirs = package.APOLLOAdamW([group], **RATES, no_deprecation_warning=True)

    def same_projection(shape, **_):
        projection = drawn.pop(0) * options["rank"] ** 0.5
        return projection if projection.shape == shape else projection.T

    monkeypatch.setattr(package.random_projector, "stable_randn", same_projection)
    for step in range(8):
        run(ours, [step])
        drawn[:] = [ours.state[p]["projection"] for p in parameters_of(ours)]
        run(theirs, [step])

    assert_same_course(ours, theirs, 1e-4)
    assert ours.state[parameters_of(ours)[1]]["exp_avg"].shape == (9, options["rank"])
