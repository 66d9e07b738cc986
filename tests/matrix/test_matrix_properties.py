"""What every matrix rule promises."""

import copy
import io
import math
import pickle
import warnings

import pytest
import torch
from matrix_rules import (
    RATES,
    RULES,
    SHAPES,
    assert_same_course,
    errors,
    every_rule,
    gradient,
    parameters,
    run,
    set_gradients,
)

import schuss
from schuss import _engine
from schuss._step import offload as _offload
from support import assert_same_bits, master_of, parameters_of, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:schuss skipped", "error:schuss could not decompose")


def is_finite(opt):
    return all(value.isfinite().all() for value in snapshot(opt).values())


def run_backward(opt, steps):
    for step in steps:
        params = enumerate(parameters_of(opt))
        sum((p * gradient(p.shape, step, number).to(p.device)).sum() for number, p in params).backward()
        opt.step()
        opt.zero_grad()
    return opt


def test_every_matrix_rule_is_in_the_table():
    names = {name for name in _engine.rule_names() if "flatten" in _engine.rule_defaults(name)}

    assert names == {*RULES, "galore_adamw8bit_per_layer"}


@every_rule
def test_zero_gradients_only_decay_and_do_no_harm_to_later_steps(rule, device):
    opt = run(rule.on(device), range(5), torch.zeros_like)
    decays = 4 if rule.name == "soap" else 5
    for p, start in zip(parameters_of(opt), parameters(device, rule.shapes), strict=True):
        torch.testing.assert_close(p, start * (1 - 0.05 * 0.1) ** decays)

    run(opt, range(5, 10), torch.abs)

    assert is_finite(opt)
    for p, start in zip(parameters_of(opt), parameters(device, rule.shapes), strict=True):
        assert (p - start).mean() < -0.002


@every_rule
@pytest.mark.parametrize(
    "edit",
    [
        lambda grad: grad[:1].expand_as(grad),
        lambda grad: grad * (torch.arange(len(grad)) == 1)[:, None],
        torch.ones_like,
    ],
    ids=["equal rows", "one row", "constant"],
)
def test_gradients_of_rank_one_give_steps_of_an_ordinary_size(rule, edit, device):
    opt = run(rule.on(device), range(8), edit)

    assert is_finite(opt)
    for p, start in zip(parameters_of(opt), parameters(device, rule.shapes), strict=True):
        assert (p - start).square().mean().sqrt() < 8 * RATES["lr"] * 2


@every_rule
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_skipped_step_changes_no_bit_and_leaves_no_trace(rule, bad, device):
    opt = rule.on(device, skip_nonfinite=True)
    for step in range(5):
        before = snapshot(opt)
        set_gradients(opt, step)
        parameters_of(opt)[-1].grad[-1, -1] = bad
        opt.step()

        assert opt.metrics()["skipped"] == 1
        assert_same_bits({key: snapshot(opt)[key] for key in before}, before)
        run(opt, [step])

    assert_same_bits(snapshot(opt), snapshot(run(rule.on(device), range(5))))


@every_rule
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("when", [0, 3])
def test_without_skipping_a_bad_gradient_spoils_no_other_parameter(rule, bad, when, device):
    shapes = [(4, 5)] * 3  # which are orthogonalised as one batch
    opt = run(rule.on(device, shapes), range(when))
    set_gradients(opt, when)
    parameters_of(opt)[1].grad[0, 0] = bad
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "schuss could not decompose")
        opt.step()
        run(opt, range(when + 1, 7))

    clean = run(rule.on(device, shapes), range(7))
    for i in (0, 2):
        assert_same_bits(parameters_of(opt)[i], parameters_of(clean)[i])


def _no_convergence(*args, **kwargs):
    raise torch.linalg.LinAlgError("the algorithm failed to converge")


@pytest.mark.parametrize(
    ("name", "steps", "kept", "solver", "broken"),
    [
        ("shampoo", 5, ["inv_factor_matrices"], "eigh", _no_convergence),
        ("galore_adamw", 3, ["projector_left"], "eigh", _no_convergence),
        ("soap", 3, ["Q0", "Q1"], "qr", lambda a: (torch.full_like(a, math.nan), None)),
    ],
)
def test_a_failed_decomposition_keeps_the_last_good_one_and_warns(
    name, steps, kept, solver, broken, device, monkeypatch
):
    (p,) = parameters(device, [(4, 5)])
    opt = run(RULES[name].make([("layer.weight", p)]), range(steps))
    before = snapshot(opt)

    with monkeypatch.context() as patch:
        patch.setattr(torch.linalg, solver, broken)
        with pytest.warns(RuntimeWarning, match='could not decompose a matrix of parameter "layer.weight"'):
            run(opt, [steps])

    assert is_finite(opt)
    assert not p.cpu().equal(before["0.weight"])
    assert all(opt.state[p][key].cpu().equal(before[f"0.{key}"]) for key in kept)
    run(opt, range(steps + 1, steps + 4))
    assert not any(opt.state[p][key].cpu().equal(before[f"0.{key}"]) for key in kept)


@pytest.mark.parametrize("name", ["shampoo", "soap", "galore_adamw"])
def test_a_rule_trains_along_the_axes_if_even_its_first_decomposition_fails(name, device, monkeypatch):
    monkeypatch.setattr(torch.linalg, "eigh", _no_convergence)
    opt = RULES[name].on(device, weight_decay=0)
    with pytest.warns(RuntimeWarning, match="could not decompose"):
        run(opt, range(3))
    before = copy.deepcopy(parameters_of(opt))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "schuss could not decompose")
        run(opt, [3])

    assert is_finite(opt)
    assert not any(map(torch.equal, parameters_of(opt), before))


@pytest.mark.parametrize("name", ["shampoo", "soap", "galore_adamw"])
def test_a_decomposition_that_fails_in_fp32_is_done_in_float64(name, device, monkeypatch):
    reference = run(RULES[name].on(device), range(5))
    eigh = torch.linalg.eigh
    monkeypatch.setattr(
        torch.linalg,
        "eigh",
        lambda a, out: eigh(a, out=out) if a.dtype == torch.float64 else _no_convergence(),
    )

    assert_same_course(run(RULES[name].on(device), range(5)), reference, 2e-4)


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_run_that_is_resumed_after_every_step_has_the_same_bits(rule, dtype, device):
    opt = rule.make(parameters(device, rule.shapes, dtype))
    for step in range(7):
        file = io.BytesIO()
        torch.save(opt.state_dict(), file)
        opt = rule.make(copy.deepcopy(parameters_of(opt)), lr=1)
        opt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        run(opt, [step])

    assert_same_bits(
        snapshot(opt), snapshot(run(rule.make(parameters(device, rule.shapes, dtype)), range(7)))
    )


@every_rule
def test_a_pickled_optimizer_goes_on_with_the_same_bits(rule, device):
    opt = run(rule.on(device), range(2))
    twin = pickle.loads(pickle.dumps(opt))

    assert_same_bits(snapshot(run(twin, range(2, 6))), snapshot(run(opt, range(2, 6))))


@every_rule
def test_a_plain_state_dict_has_all_the_state_in_fp32(rule, device):
    opt = run(rule.make(parameters(device, rule.shapes, torch.bfloat16)), range(4))

    for p, plain in zip(parameters_of(opt), opt.plain_state_dict()["state"].values(), strict=True):
        assert plain.keys() == {key for key in opt.state[p] if not key.endswith(("_scale", "_remainder"))}
        for key, entry in plain.items():
            assert (entry.dtype, entry.device.type) == (torch.float32, "cpu")
            assert opt.state[p][key].dtype == torch.uint8 or entry.equal(opt.state[p][key].cpu())


@every_rule
def test_a_checkpoint_that_lacks_an_entry_or_has_another_shape_is_refused(rule):
    opt = run(rule.on("cpu"), range(2))
    before = snapshot(opt)
    saved = run(rule.on("cpu"), range(4)).state_dict()
    state = saved["state"][1]
    for key in state.keys() - {"step"}:
        damaged = [{**state, key: torch.zeros(3, 11)}]
        if len(state) > 2:  # With only a step count, the rule starts afresh.
            damaged.append({**state, key: None})
        for entries in damaged:
            with pytest.raises(ValueError, match=f"'{key}'"):
                opt.load_state_dict({**saved, "state": {**saved["state"], 1: entries}})

    assert_same_bits(snapshot(opt), before)


@every_rule
def test_state_that_was_only_asked_for_is_that_of_a_new_optimizer(rule, device):
    """As torch.distributed.checkpoint asks for it."""
    opt = run(rule.on(device, lr=0), [0], torch.zeros_like)
    opt.param_groups[0]["lr"] = RATES["lr"]

    assert opt.state
    assert_same_bits(snapshot(run(opt, range(4))), snapshot(run(rule.on(device), range(4))))


@every_rule
def test_clipping_gives_the_step_of_the_clipped_gradients(rule, device):
    by_hand = rule.on(device, SHAPES)
    for step in range(5):
        set_gradients(by_hand, step)
        torch.nn.utils.clip_grad_norm_(parameters_of(by_hand), 10)
        by_hand.step()

    assert_same_course(run(rule.on(device, SHAPES, max_grad_norm=10), range(5)), by_hand)
    assert min(errors(run(rule.on(device, SHAPES), range(5)), by_hand)) > 0.01


@every_rule
@pytest.mark.parametrize(
    ("options", "given", "meant"),
    [
        ({"loss_scale": 1024}, lambda grad: grad * 1024, torch.clone),
        ({"maximize": True}, torch.neg, torch.clone),
        ({"max_grad_value": 1}, torch.clone, lambda grad: grad.clamp(-1, 1)),
        ({"metrics_every": 1}, torch.clone, torch.clone),
    ],
    ids=["loss_scale", "maximize", "max_grad_value", "metrics"],
)
def test_the_rule_gets_the_gradient_that_the_engines_options_mean(rule, options, given, meant, device):
    opt = run(rule.on(device, **options), range(5), given)

    assert_same_bits(snapshot(opt), snapshot(run(rule.on(device), range(5), meant)))
    assert_same_bits(parameters_of(opt)[0].grad, given(gradient(rule.shapes[0], 4)))


@every_rule
def test_a_schedule_sets_the_rate(rule, device):
    scheduled = rule.on(
        device, schedule={"name": "cosine", "warmup_steps": 2, "total_steps": 6, "first_step": 1}
    )
    by_hand = rule.on(device)
    rates = set()
    for step in range(5):
        by_hand.param_groups[0]["lr"] = rate = run(scheduled, [step]).metrics()["lr"]
        rates.add(rate)
        run(by_hand, [step])

    assert len(rates) > 3
    assert_same_course(scheduled, by_hand, 1e-6)


@every_rule
def test_metrics_describe_the_gradient_and_the_weight_before_the_update(rule, device):
    opt = run(rule.on(device, metrics_every=1), range(3))
    before = snapshot(opt)
    metrics = run(opt, [3]).metrics()

    grads = [p.grad for p in parameters_of(opt)]
    assert metrics["total_grad_norm"] == pytest.approx(float(torch.nn.utils.get_total_norm(grads)), rel=1e-5)
    assert metrics["grad/1.max"] == grads[1].abs().max()
    for kind in {key.partition("/")[0] for key in metrics if key.endswith("/1.norm")} - {"grad", "update"}:
        entry = before["1.weight" if kind == "param" else f"1.{kind}"]
        assert metrics[f"{kind}/1.norm"] == pytest.approx(float(entry.norm()), rel=1e-5)
    assert "param/1.norm" in metrics
    moved = snapshot(opt)["1.weight"] - before["1.weight"]
    assert metrics["update/1.norm"] == pytest.approx(float(moved.norm()), rel=1e-3)


@every_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_weight_with_its_master_follows_an_fp32_twin(rule, dtype, device):
    params = parameters(device, rule.shapes, dtype)
    twins = [torch.nn.Parameter(p.detach().float()) for p in params]
    opt = run(rule.make(params), range(5))
    run(rule.make(twins), range(5))

    for p, twin in zip(params, twins, strict=True):
        assert_same_bits(master_of(opt, p), twin)


@every_rule
def test_a_parameter_without_a_gradient_waits_and_counts_its_own_steps(rule, device):
    opt = rule.on(device)
    first = parameters_of(opt)[0]
    for step in range(7):
        set_gradients(opt, step)
        if step in (0, 3):
            first.grad = None
        opt.step()

    assert_same_bits(first, parameters_of(run(rule.on(device), [1, 2, 4, 5, 6]))[0])


@every_rule
def test_empty_tensors_change_nothing_for_the_others(rule, device):
    among = run(rule.on(device, [(4, 5), (0, 4), (4, 0), (0,)]), range(4))
    among.load_state_dict(copy.deepcopy(among.state_dict()))

    assert_same_bits(parameters_of(among)[0], parameters_of(run(rule.on(device, [(4, 5)]), range(4)))[0])


@every_rule
def test_groups_of_a_matrix_rule_and_of_adamw_step_as_two_optimizers_would(rule, device):
    shapes = [*rule.shapes, (7,), (3, 4)]
    ours, theirs = parameters(device, shapes), parameters(device, shapes)
    together = rule.make([{"params": ours[:-2]}, {"params": ours[-2:], "rule": "adamw", "lr": 0.01}])
    apart = rule.make(theirs[:-2]), torch.optim.AdamW(theirs[-2:], lr=0.01, weight_decay=0.1)
    for step in range(5):
        run(together, [step])
        for p, twin in zip(ours, theirs, strict=True):
            twin.grad = p.grad
        for opt in apart:
            opt.step()

    torch.testing.assert_close(ours, theirs, rtol=2e-6, atol=1e-6)


@every_rule
def test_updating_during_backward_is_the_ordinary_step(rule, device):
    opt = run_backward(rule.on(device, in_backward=True), range(5))

    # Muon's matrices are no longer multiplied in batches, which may round differently.
    assert_same_course(opt, run(rule.on(device), range(5)), 2e-5)


def test_galore_per_layer_frees_each_gradient_and_has_the_bits_of_the_ordinary_step(device):
    rule = RULES["galore_adamw8bit"]
    params = parameters(device, rule.shapes)
    opt = run_backward(
        schuss.Optimizer(params, "galore_adamw8bit_per_layer", **RATES, **rule.options), range(5)
    )

    assert_same_bits(snapshot(opt), snapshot(run(rule.on(device), range(5))))
    params[0].sum().backward()
    assert params[0].grad is None


@every_rule
def test_offloaded_state_gives_the_steps_of_the_cpu(rule, device, monkeypatch):
    reference = run(rule.on("cpu", max_grad_norm=10), range(5))
    monkeypatch.setattr(_offload, "BUCKET_BYTES", 64)
    monkeypatch.setattr(_offload, "is_remote", lambda tensor: True)
    opt = run(rule.on(device, max_grad_norm=10, offload=True), range(2))
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))

    assert_same_course(run(opt, range(2, 5)), reference, 2e-5)
    assert all(entry.is_cpu for state in opt.state.values() for entry in state.values())


@every_rule
def test_a_step_works_under_autocast_and_other_defaults_of_torch(rule, device):
    reference = run(rule.on(device), range(4))
    opt = rule.on(device)
    for step in range(4):
        set_gradients(opt, step)
        torch.set_default_dtype(torch.bfloat16)
        try:
            with torch.autocast(device, torch.bfloat16), torch.device("meta"):
                opt.step()
        finally:
            torch.set_default_dtype(torch.float32)

    assert_same_bits(snapshot(opt), snapshot(reference))
