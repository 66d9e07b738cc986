"""Random lives of an optimizer: steps, missing gradients, NaNs, changed options, new groups and checkpoints.

An event changes where training goes. A detour, such as saving and resuming, must not. So a life has to end
on the bits of an optimizer that saw only its events, and, if the rule has a formula, near float64
arithmetic that saw the same.
"""

import copy
import inspect
import io
import pickle
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from subjects import SUBJECTS, every_subject, shapes_for

from pointwise_rules import advance
from schuss import _engine
from support import assert_same_bits, parameters_of, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:schuss skipped")

HORIZON = 60
SCHEDULE = {"name": "linear", "total_steps": HORIZON}
NARROW = {
    "skip_sigma": 1,
    "skip_window": 4,
    "loss_scale": "dynamic",
    "metrics_every": 3,
    "schedule": SCHEDULE,
}
SETUPS = {
    "plain": (torch.float32, {"skip_nonfinite": True}),
    "clipped": (torch.float32, {"max_grad_norm": 10.0, "schedule": SCHEDULE}),
    "int8": (torch.bfloat16, {**NARROW, "state_dtype": "int8", "max_grad_norm_ratio": 1.1}),
    "stochastic": (torch.bfloat16, {"state_dtype": "bf16", "master": "stochastic", "max_grad_value": 1.0}),
}


class Formula(torch.optim.Optimizer):
    """A formula with torch's groups. Each parameter counts its own steps."""

    def __init__(self, params, formula, options):
        super().__init__(params, options)
        self._formula = formula

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state.setdefault(p, defaultdict(lambda p=p: p.new_zeros(())))
                state["count"] = int(state["count"]) + 1
                p.copy_(self._formula(p.clone(), p.grad, state, state["count"], SimpleNamespace(**group)))


class Ours:
    """Carries events out. Their arguments are plain data, so that another can repeat them."""

    def __init__(self, rule, setup, device):
        self.rule, self.device = rule, device
        self.dtype, self.options = SETUPS[setup]
        large = [] if self.dtype == torch.float32 else [(16, 260)]  # enough for narrow state
        self.opt = self.make(self.tensors([*shapes_for(rule), *large], 0))

    def make(self, params):
        return self.rule.make(params, **self.options)

    def tensors(self, shapes, seed):
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(shape, generator=generator).to(self.device, self.dtype) for shape in shapes]

    def give_gradients(self, seed, missing):
        params = parameters_of(self.opt)
        for number, grad in enumerate(self.tensors([p.shape for p in params], seed)):
            params[number].grad = None if number in missing else grad

    def step(self, seed, missing):
        self.give_gradients(seed, missing)
        for p in parameters_of(self.opt):
            if p.grad is not None and "loss_scale" in self.options:
                p.grad.copy_(self.opt.scale(p.grad))
        advance(self.opt)

    def spoilt_step(self, seed, number, value):
        self.give_gradients(seed, ())
        parameters_of(self.opt)[number].grad.view(-1)[-1] = value
        advance(self.opt)
        assert self.opt.metrics()["skipped"] == 1

    def change(self, number, key, value):
        self.opt.param_groups[number][key] = value

    def add_group(self, shapes, seed, options):
        self.opt.add_param_group({"params": self.tensors(shapes, seed), **options})
        self.switch("train")

    def switch(self, *modes):
        for mode in modes:
            getattr(self.opt, mode)()


class Exact(Ours):
    """The same events in float64, with torch's clipping and a schedule by hand."""

    updates = 0

    def tensors(self, shapes, seed):
        return [tensor.to("cpu", torch.float64) for tensor in super().tensors(shapes, seed)]

    def make(self, params):
        options = {**_engine.rule_defaults(self.rule.name), **self.rule.make([torch.ones(2, 2)]).defaults}
        if "train_mode" not in options:
            return Formula(params, self.rule.formula, options)
        # It counts by group, which the formula does not know.
        opt = getattr(pytest.importorskip("schedulefree"), self.rule.cls.__name__)(
            params, **self.rule.options
        )
        opt.train()
        return opt

    def step(self, seed, missing):
        self.give_gradients(seed, missing)
        if limit := self.options.get("max_grad_norm"):
            torch.nn.utils.clip_grad_norm_(parameters_of(self.opt), limit)
        peaks = [group["lr"] for group in self.opt.param_groups]
        for group in self.opt.param_groups:
            if "schedule" in self.options:
                group["lr"] *= 1 - self.updates / HORIZON
        self.opt.step()
        for group, peak in zip(self.opt.param_groups, peaks, strict=True):
            group["lr"] = peak
        self.updates += 1

    def spoilt_step(self, seed, number, value):
        pass

    def switch(self, *modes):
        if not isinstance(self.opt, Formula):
            super().switch(*modes)


class Life(Ours):
    def __init__(self, rule, setup, device, seed):
        super().__init__(rule, setup, device)
        self.rng, self.events, self.checkpoints = random.Random(f"{rule} {setup} {seed}"), [], []
        detours = [self.save, self.resume, self.roll_back, self.reload, self.clone, self.refused_step]
        for _ in range(40):
            if self.rng.random() < 0.4:
                self.rng.choice(detours)()
                continue
            name, *arguments = event = self.next_event()
            getattr(self, name)(*arguments)
            self.events.append(event)

    def next_event(self):
        rng, groups, count = self.rng, self.opt.param_groups, len(parameters_of(self.opt))
        seed, number = rng.randrange(1, 2**31), rng.randrange(len(groups))
        chance_of_missing = rng.choice([0, 0, 0.3, 0.7, 1])
        changes = [("lr", rng.choice([0.0, 0.003, 0.02])), ("weight_decay", rng.choice([0.0, 0.3]))]
        changes += [("betas", (0.8, 0.9, *self.opt.defaults.get("betas", ())[2:])), ("momentum", 0.7)]
        key, value = rng.choice([(k, v) for k, v in changes if k == "weight_decay" or self.may_change(k)])
        events = [
            ("step", seed, [i for i in range(count) if rng.random() < chance_of_missing]),
            ("spoilt_step", seed, rng.randrange(count), rng.choice([torch.nan, torch.inf, -torch.inf])),
            ("change", number, key, value),
            ("add_group", rng.sample(shapes_for(self.rule), 2), seed, {key: value}),
            ("switch", "eval", "train"),
        ]
        return rng.choices(events, weights=[12, 2, 3, 1, 1])[0]

    def may_change(self, key):
        """Not an option that is off, and so has no state yet."""
        return bool(self.opt.defaults.get(key))

    def save(self):
        file = io.BytesIO()
        weights = [group["params"] for group in self.opt.param_groups]
        torch.save((weights, self.opt.state_dict()), file)
        self.checkpoints.append((file.getvalue(), list(self.events)))

    def resume(self):
        """As a new process would."""
        self.save()
        weights, saved = torch.load(io.BytesIO(self.checkpoints[-1][0]), weights_only=True)
        self.opt = self.rule.cls([{"params": own} for own in weights], **self.rule.options | self.options)
        self.opt.load_state_dict(saved)

    def roll_back(self):
        """Into the live optimizer, which refuses a checkpoint from before it had all its groups."""
        if not self.checkpoints:
            return
        data, events = self.rng.choice(self.checkpoints)
        weights, saved = torch.load(io.BytesIO(data), weights_only=True)
        if len(weights) != len(self.opt.param_groups):
            with pytest.raises(ValueError, match="groups"):
                self.opt.load_state_dict(saved)
            return
        old = [weight for own in weights for weight in own]
        if [p.shape for p in parameters_of(self.opt)] == [weight.shape for weight in old]:
            for p, weight in zip(parameters_of(self.opt), old, strict=True):
                p.copy_(weight)
            self.opt.load_state_dict(saved)
            self.events = list(events)

    def reload(self):
        self.opt.load_state_dict(self.opt.state_dict())

    def clone(self):
        self.opt = self.rng.choice([copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))])(self.opt)

    def refused_step(self):
        group = self.rng.choice(self.opt.param_groups)
        before, group["weight_decay"] = group["weight_decay"], self.rng.choice([-1, "some", torch.nan])
        self.give_gradients(1, ())
        with pytest.raises(ValueError, match="weight_decay"):
            self.opt.step()
        group["weight_decay"] = before


def replayed(trainer, events):
    for name, *arguments in events:
        getattr(trainer, name)(*arguments)
    return trainer.opt


def saved_groups(opt):
    """torch gives an unpickled optimizer one more default."""
    return [{"differentiable": False, **group} for group in opt.state_dict()["param_groups"]]


def check(rule, setup, device, seed):
    life = Life(rule, setup, device, seed)
    twin = replayed(Ours(rule, setup, device), life.events)
    assert_same_bits(snapshot(life.opt), snapshot(twin))
    assert saved_groups(life.opt) == saved_groups(twin)
    has_no_rate_to_schedule = "schedule" in life.options and twin.defaults["lr"] is None
    # `Formula` steps one tensor at a time, which a formula with sums over all of them cannot.
    has_formula = rule.formula is not None and not inspect.isgeneratorfunction(rule.formula)
    if not has_formula or life.dtype != torch.float32 or has_no_rate_to_schedule:
        return
    exact = replayed(Exact(rule, setup, device), life.events)
    bound = 3 * (len(life.events) + 2) * 2**-24  # as in assert_follows_formula
    for ours, theirs in zip(parameters_of(life.opt), parameters_of(exact), strict=True):
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=bound, atol=bound)


@every_subject
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 12), marks=pytest.mark.slow)], ids=str)
def test_a_random_life_ends_where_its_reference_does(rule, setup, seeds, device):
    for seed in seeds:
        check(rule, setup, device, seed)


def test_lives_in_two_threads_do_not_touch_each_other(device):
    with ThreadPoolExecutor(2) as pool:
        for life in [pool.submit(check, rule, "int8", device, -1) for rule in SUBJECTS[::4]]:
            life.result()
