"""What the code around a torch optimizer does to it."""

import copy
import math
import pickle

import pytest
import torch
from torch.optim import lr_scheduler

import schuss
from support import (
    assert_near,
    assert_same_bits,
    give_gradients,
    parameters_of,
    random_parameters,
    snapshot,
    twins_of,
)

SHAPES = [(5,), (3, 91), ()]


class Pair:
    """One of our optimizers and torch's, over the same values in two groups."""

    def __init__(self, device, name="AdamW", **options):
        self.params = random_parameters(SHAPES, device)
        self.twins = twins_of(self.params)
        self.both = self.ours, self.theirs = [
            cls([{"params": ps[:1], "lr": 0.02}, {"params": ps[1:]}], lr=0.01, foreach=False, **options)
            for cls, ps in [(getattr(schuss, name), self.params), (getattr(torch.optim, name), self.twins)]
        ]

    def step(self, without=()):
        give_gradients(self.params, self.twins)
        for i in without:
            self.params[i].grad = self.twins[i].grad = None
        self.ours.step()
        self.theirs.step()
        assert_near(self.params, self.twins)


SCHEDULERS = {
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, [lambda n: n / 4, lambda n: 0.5**n]),
    "cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 6),
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, total_steps=10),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.001, 0.05, step_size_up=3),
    "sequential": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt, 0.1), lr_scheduler.ExponentialLR(opt, 0.5)], [3]
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_torchs_schedulers_steer_rates_and_momenta(name, options, scheduler, device):
    pair = Pair(device, name, **options)
    schedulers = [SCHEDULERS[scheduler](opt) for opt in pair.both]
    for _ in range(8):
        pair.step()
        for each in schedulers:
            each.step()


def test_the_rate_may_change_its_type_between_steps(device):
    pair = Pair(device)
    rate = torch.tensor(0.03, device=device)
    for value in (0.05, rate, rate, torch.tensor([0.04], dtype=torch.float64), 1, rate.bfloat16()):
        rate.mul_(0.5)
        pair.ours.param_groups[1]["lr"] = value
        pair.theirs.param_groups[1]["lr"] = float(value)
        pair.step()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("AdamW", [("weight_decay", 0.5), ("betas", (0.5, 0.6)), ("eps", 0.1), ("maximize", True)]),
        ("SGD", [("momentum", 0.9), ("momentum", 0), ("momentum", 0.5), ("dampening", 0.1)]),
    ],
)
def test_options_are_read_anew_at_every_step(name, changes, device):
    pair = Pair(device, name, **({"dampening": 0.5} if name == "SGD" else {}))
    pair.step()
    for key, value in changes:
        for opt in pair.both:
            opt.param_groups[1][key] = value
        pair.step()
        pair.step()


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})])
def test_a_parameter_without_a_gradient_is_left_alone(name, options, device):
    pair = Pair(device, name, weight_decay=0.1, **options)
    pair.step(without=[0, 1, 2])
    assert not pair.ours.state
    for step in range(1, 10):
        pair.step(without=[1] if step % 3 else [])
        assert (pair.params[1] in pair.ours.state) == (step >= 3)
    assert [pair.ours.state[p]["step"] for p in pair.params] == [9, 3, 9]


def test_tensors_of_two_dtypes_in_one_group_count_their_own_steps(device):
    params = [*random_parameters([(9,)], device), *random_parameters([(9,)], device, torch.bfloat16)]
    twins = twins_of(params)
    ours, theirs = schuss.Adam(params, lr=0.1), torch.optim.Adam(twins, lr=0.1)
    for _ in range(4):
        give_gradients(params, twins)
        ours.step()
        theirs.step()
    assert [ours.state[p]["step"] for p in params] == [4, 4]
    assert_near(params[:1], twins[:1])
    assert_same_bits(params[1], twins[1].bfloat16())


def test_a_group_can_be_added_in_the_middle_of_a_run(device):
    pair = Pair(device)
    pair.step()
    pair.params += random_parameters([(300,)], device)
    pair.twins += twins_of(pair.params[-1:])
    for opt, params in zip(pair.both, (pair.params, pair.twins), strict=True):
        opt.add_param_group({"params": []})
        opt.add_param_group({"params": params[-1], "betas": (0.5, 0.5), "note": print})
    pair.step()
    pair.step()
    assert pair.ours.param_groups[-1]["note"] is print


def test_parameters_may_be_swapped_for_others_after_construction(device):
    pair = Pair(device)
    pair.params[0] = torch.nn.Parameter(pair.params[0].detach().clone())
    pair.ours.param_groups[0]["params"] = pair.params[:1]
    pair.step()
    pair.params[1].data = pair.params[1].detach().clone()
    pair.step()


def test_a_closure_runs_once_with_autograd_before_gradients_are_read(device):
    p = torch.ones(3, device=device, requires_grad=True)
    opt = schuss.SGD([p], lr=0.25)
    losses = []

    def closure():
        opt.zero_grad(set_to_none=True)
        losses.append(p.square().sum())
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert opt.step(closure) is losses[0]
        assert opt.step(closure=closure) is losses[1]
    assert len(losses) == 2
    assert (p == 0.25).all()


def test_every_hook_fires_once_and_sees_the_final_state(device):
    schuss.Optimizer(random_parameters(SHAPES)).step()  # Has torch wrap the base class as well.
    (p,) = random_parameters([(3,)], device)
    give_gradients([p])
    opt = schuss.AdamW([p])
    calls = []
    for hook in ("step", "state_dict", "load_state_dict"):
        for when in (f"{hook}_pre", f"{hook}_post"):
            register = getattr(opt, f"register_{when}_hook")
            register(lambda o, *_, when=when: calls.append((when, int(o.state.get(p, {}).get("step", 0)))))
    opt.step()
    saved = copy.deepcopy(opt.state_dict())
    saved["state"][0]["step"] = 7
    opt.load_state_dict(saved)
    assert calls == [
        *[("step_pre", 0), ("step_post", 1)],
        *[("state_dict_pre", 1), ("state_dict_post", 1)],
        *[("load_state_dict_pre", 1), ("load_state_dict_post", 7)],
    ]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))])
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "Lion"])
def test_a_copy_goes_on_exactly_as_the_original(name, steps, duplicate, device):
    params = random_parameters(SHAPES, device, torch.bfloat16)
    schedule = {"name": "cosine", "warmup_steps": 2, "total_steps": 9}
    opt = getattr(schuss, name)(params, lr=0.01, max_grad_norm_ratio=1.1, schedule=schedule)
    for _ in range(steps):
        give_gradients(params)
        opt.step()
    other = duplicate(opt)
    other.add_param_group({"params": []})
    for _ in range(3):
        give_gradients(params, parameters_of(other))
        opt.step()
        other.step()
    assert type(other) is type(opt)
    assert_same_bits(snapshot(other), snapshot(opt))


def test_autograd_notices_a_backward_pass_through_old_weights(device):
    p = torch.ones(3, device=device, requires_grad=True)
    loss = p.square().sum()
    loss.backward(retain_graph=True)
    schuss.SGD([p]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_step_works_inside_a_compiled_function(device):
    pair = Pair(device)
    step = pair.ours.step
    pair.ours.step = torch.compile(lambda: step(), backend="eager")
    pair.step()
    pair.step()


def test_a_wrapper_may_swap_the_class_as_lightning_does(device):
    pair = Pair(device)
    pair.ours.__class__ = type("Wrapped", (type("Mixin", (), {}), schuss.AdamW), {})
    pair.step()


@pytest.mark.parametrize("unscale_first", [False, True])
def test_under_gradscaler_gradients_are_unscaled_once_and_then_clipped(unscale_first, device):
    p = torch.zeros(4, device=device, requires_grad=True)
    opt = schuss.SGD([p], lr=1.0, momentum=0.9, dampening=0.5, max_grad_norm=1.0)
    scaler = torch.amp.GradScaler(device, init_scale=2048)
    for slope in (math.inf, 2.0):
        opt.zero_grad()
        scaler.scale((slope * p).sum()).backward()
        if unscale_first:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
    assert scaler.get_scale() == 1024
    assert opt.metrics()["total_grad_norm"] == 4
    assert p.tolist() == pytest.approx([-0.5] * 4)


def test_accelerate_learns_of_the_steps_that_its_scaler_skips():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.Accelerator(cpu=True)
    try:
        p = torch.zeros(4, requires_grad=True)
        scaler = torch.amp.GradScaler("cpu")
        opt = accelerate.optimizer.AcceleratedOptimizer(schuss.AdamW([p], max_grad_norm=1.0), scaler=scaler)
        skipped = []
        for slope in (1, math.inf, math.inf, 1, 1, 1):
            opt.zero_grad()
            scaler.scale((slope * p).sum()).backward()
            opt.step()
            skipped.append(opt.step_was_skipped)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert skipped == [False, True, True, False, False, False]
    assert opt.state[p]["step"] == 4
