"""What every row of the table of rules promises."""

import copy
import io

import pytest
import torch

import schuss
from pointwise_rules import (
    ALIASES,
    RULES,
    advance,
    assert_follows_formula,
    every_rule,
    parameters,
    run,
    set_gradients,
)
from schuss import _engine
from support import assert_same_bits, master_of, parameters_of, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:schuss skipped")


def weights(opt):
    return {key: value for key, value in snapshot(opt).items() if key.endswith(".weight")}


def test_every_rule_is_in_the_table():
    pointwise = {name for name in _engine.rule_names() if "flatten" not in _engine.rule_defaults(name)}
    assert pointwise == {rule.name for rule in RULES} | ALIASES.keys()


@pytest.mark.parametrize("alias", ALIASES)
def test_a_config_name_has_the_defaults_of_the_class_it_stands_for(alias, device):
    name, options = ALIASES[alias]
    ours = schuss.Optimizer(parameters(device), alias.upper())
    spelled_out = schuss.Optimizer(parameters(device), name, **options)

    assert {**ours.defaults, "rule": name} == spelled_out.defaults
    assert_same_bits(snapshot(run(ours, range(3))), snapshot(run(spelled_out, range(3))))


@every_rule
def test_100_steps_follow_the_formula_in_float64(rule, device):
    assert_follows_formula(rule, parameters(device), 100)


@every_rule
def test_clipping_gives_the_step_of_the_clipped_gradients(rule, device):
    assert_follows_formula(rule, parameters(device), 10, limit=20.0)


@every_rule
def test_odd_sizes_follow_the_formula(rule, device):
    shapes = [(1,), (15,), (17,), (255,), (257,), (1, 1), (1, 300), (300, 1), (3, 1, 2, 5), (67, 1031)]
    assert_follows_formula(rule, parameters(device, shapes), 3)


@every_rule
def test_empty_tensors_change_nothing_for_the_others(rule, device):
    alone = run(rule.make(parameters(device, [(9, 5)])), range(3))
    among = run(rule.make(parameters(device, [(9, 5), (0,), (0, 4), (4, 0)])), range(3))

    assert_same_bits(parameters_of(among)[0], parameters_of(alone)[0])
    assert all(value.isfinite().all() for value in snapshot(among).values())


@every_rule
def test_the_name_and_the_class_give_the_same_bits(rule, device):
    by_name = schuss.Optimizer(parameters(device), rule.name, **rule.options)
    by_name.train()

    assert_same_bits(snapshot(run(by_name, range(3))), snapshot(run(rule.make(parameters(device)), range(3))))


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_has_the_same_bits(rule, dtype, device):
    opt = run(rule.make(parameters(device, dtype=dtype)), range(2))
    file = io.BytesIO()
    torch.save(opt.state_dict(), file)
    file.seek(0)
    resumed = rule.make(copy.deepcopy(parameters_of(opt)), weight_decay=0.5)

    resumed.load_state_dict(torch.load(file, weights_only=True))

    assert_same_bits(snapshot(run(resumed, range(2, 6))), snapshot(run(opt, range(2, 6))))


@every_rule
def test_a_deep_copy_goes_on_with_the_same_bits(rule, device):
    opt = run(rule.make(parameters(device)), range(2))
    twin = copy.deepcopy(opt)

    assert_same_bits(snapshot(run(twin, range(2, 5))), snapshot(run(opt, range(2, 5))))


@every_rule
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_skipped_step_leaves_no_trace(rule, steps_before, poison, device):
    params = parameters(device)
    opt = run(rule.make(params, skip_nonfinite=True), range(steps_before))
    before = snapshot(opt)
    set_gradients(params, 99)
    params[0].grad[-1, -1] = poison

    advance(opt)
    assert opt.metrics()["skipped"] == 1
    after = snapshot(opt)
    assert_same_bits({key: after[key] for key in before}, before)

    undisturbed = run(rule.make(parameters(device), skip_nonfinite=True), range(5))
    assert_same_bits(snapshot(run(opt, range(steps_before, 5))), snapshot(undisturbed))


@every_rule
def test_a_spike_leaves_no_trace_in_weights_or_state(rule, device):
    params = parameters(device)
    opt = run(rule.make(params, skip_sigma=6, skip_window=8), range(5))
    before = snapshot(opt)
    set_gradients(params, 5, scale=100)

    opt.step()

    assert opt.metrics()["skipped"] == 1
    assert_same_bits(snapshot(opt), before)


@every_rule
def test_a_loss_scale_is_divided_out_exactly(rule, device):
    params = parameters(device)
    opt = rule.make(params, loss_scale=1024.0)
    for step in range(3):
        set_gradients(params, step, scale=1024)
        advance(opt)

    assert_same_bits(snapshot(opt), snapshot(run(rule.make(parameters(device)), range(3))))


@every_rule
def test_maximize_is_the_step_of_the_negated_gradients(rule, device):
    params = parameters(device)
    opt = rule.make(params, maximize=True)
    for step in range(3):
        set_gradients(params, step, scale=-1)
        advance(opt)

    assert_same_bits(weights(opt), weights(run(rule.make(parameters(device)), range(3))))


@every_rule
def test_metrics_describe_the_step_and_never_change_it(rule, device):
    params = parameters(device)
    watched = run(rule.make(params, metrics_every=1), range(2))
    weight_norm = params[0].double().norm().item()
    metrics = run(watched, [2]).metrics()

    assert metrics["param/0.norm"] == pytest.approx(weight_norm, rel=1e-6)
    assert metrics["grad/0.norm"] == pytest.approx(params[0].grad.double().norm().item(), rel=1e-6)
    assert_same_bits(snapshot(watched), snapshot(run(rule.make(parameters(device)), range(3))))


@every_rule
def test_metrics_outlast_the_other_operations(rule, device):
    params = parameters(device)
    opt = run(rule.make(params, max_grad_norm=1.0, metrics_every=1), range(2))
    unread = run(rule.make(parameters(device), max_grad_norm=1.0, metrics_every=1), range(2))
    set_gradients(parameters_of(unread), 7, scale=3)

    unread.update_hessian()
    unread.eval()

    assert unread.metrics() == opt.metrics()


@every_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_have_the_bits_of_an_fp32_twin(rule, dtype, device):
    params = parameters(device, dtype=dtype)
    twins = [torch.nn.Parameter(p.detach().float()) for p in params]
    opt, twin = rule.make(params), rule.make(twins)
    for step in range(5):
        set_gradients(params, step)
        for p, wide in zip(params, twins, strict=True):
            wide.grad = p.grad.float()
        for each in (opt, twin):
            advance(each)
            each.eval()
            each.train()

    for p, wide in zip(params, twins, strict=True):
        assert_same_bits(master_of(opt, p), wide)


@every_rule
def test_the_number_of_threads_changes_no_bit(rule):
    def result(threads):
        torch.set_num_threads(threads)
        params = parameters(shapes=[(131, 1031), (3, 50, 129), (70_001,)])
        return snapshot(run(rule.make(params, max_grad_norm=1.0), range(2)))

    assert_same_bits(result(3), result(1))


@every_rule
def test_gradients_are_never_written(rule, device):
    params = parameters(device)
    opt = rule.make(params, max_grad_norm=0.1, maximize=True, loss_scale=8.0)
    set_gradients(params, 0)
    before = [p.grad.clone() for p in params]

    advance(opt)
    advance(opt)

    for p, grad in zip(params, before, strict=True):
        assert_same_bits(p.grad, grad)


@every_rule
def test_a_parameter_without_a_gradient_is_left_alone(rule, device):
    *params, unused = parameters(device, [(5, 9), (7,), (3, 4)])
    opt, start = rule.make([*params, unused]), unused.detach().clone()
    set_gradients(params, 0)
    advance(opt)
    params[0].grad = None
    before = snapshot(opt)

    advance(opt)

    after = snapshot(opt)
    for key in before:
        if key.startswith("0."):
            assert_same_bits(after[key], before[key])
    assert not torch.equal(after["1.weight"], before["1.weight"])
    assert not opt.state.get(unused)
    assert_same_bits(unused, start)


@every_rule
def test_zero_weights_and_zero_gradients_stay_zero(rule, device):
    params = [torch.nn.Parameter(torch.zeros_like(p)) for p in parameters(device)]
    opt = rule.make(params)
    for step in range(2):
        set_gradients(params, step, scale=0)
        advance(opt)

    assert not any(p.any() for p in params)
    assert all(value.isfinite().all() for value in snapshot(opt).values())


@every_rule
def test_step_hooks_fire_once(rule):
    schuss.Optimizer(parameters())  # has torch wrap the base class's step too
    opt, calls = rule.make(parameters()), []
    opt.register_step_pre_hook(lambda *_: calls.append("before"))
    opt.register_step_post_hook(lambda *_: calls.append("after"))

    run(opt, [0])

    assert calls == ["before", "after"]
