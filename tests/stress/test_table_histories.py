"""An optimizer keeps what it derives from options and tensors. Whatever a host does between two steps, it has
to give the bits and the errors of an optimizer that starts each step knowing nothing."""

import copy
import random
import warnings

import pytest
import torch

import schuss
from support import assert_same_bits, parameters_of, snapshot

SHAPES = [(7,), (5, 9), (16, 260), (260, 16), (), (0, 3), (2, 3, 4, 5)]
MATRICES = [shape for shape in SHAPES if len(shape) == 2]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
RULES = {
    "adamw": {"betas": [(0.8, 0.9), [0.5, 0.99]], "amsgrad": [True, False]},
    "sgd": {"momentum": [0, 0.5, 0.9]},
    "lamb": {"eps": [1e-3, 1e-6]},
    "adafactor": {"beta1": [None, 0.9]},
    "muon": {"momentum": [0.5, 0.9], "ns_steps": [2, 5]},
    "galore_adamw": {"rank": [2, 3]},
}
OPTIONS = {
    "lr": [0.0, 0.01, 0.003, 1, "fast"],
    "weight_decay": [0.0, 0.1],
    "master": ["auto", "split8", "fp32", "stochastic", "none"],
    "state_dtype": ["fp32", "bf16", "int8"],
    "max_grad_norm": [None, 1.0],
    "max_grad_norm_ratio": [None, 1.1],
    "maximize": [False, True],
    "seed": [0, 1],
}
SCHEDULE = {"name": "linear", "total_steps": 200}


class Host:
    """Two of these with one seed do the same. Tensors that they replace are spoilt, and kept alive."""

    def __init__(self, rule, seed, device, forgets):
        self.rng, self.generator = random.Random(f"{rule} {seed}"), torch.Generator().manual_seed(seed)
        self.rule, self.device, self.forgets = rule, device, forgets
        self.shapes = MATRICES if rule in ("muon", "galore_adamw") else SHAPES
        options = {"relative_step": False} if rule == "adafactor" else {"rank": 2} if "galore" in rule else {}
        groups = [{"params": self.parameters(3)} for _ in range(2)]
        self.opt = schuss.Optimizer(groups, rule, lr=0.01, schedule=SCHEDULE, metrics_every=3, **options)
        self.replaced, self.undo = [], None

    def random(self, shape, dtype):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype)

    def parameters(self, count):
        kinds = [(self.rng.choice(self.shapes), self.rng.choice(DTYPES[:2])) for _ in range(count)]
        return [torch.nn.Parameter(self.random(*kind)) for kind in kinds]

    def moved(self, tensor):
        new = tensor.detach().clone()
        if tensor.is_floating_point() and not getattr(tensor, "is_tied", False):
            self.replaced.append(tensor.detach().fill_(torch.nan))
        return new

    def swap_data(self, p, group):
        p.data = self.moved(p)

    def transpose_memory(self, p, group):
        if p.ndim > 1:
            p.data = self.moved(p).mT.contiguous().mT

    def move_storage(self, p, group):
        """As FSDP and ZeRO-3 do: the tensor stays, and its memory goes and comes back elsewhere."""
        tensor = self.rng.choice([p.data, *self.opt.state.get(p, {}).values()])
        storage = tensor.untyped_storage()
        values = storage.clone()
        storage.resize_(0)
        self.replaced.append(values.clone())

        def bring_back():
            storage.resize_(values.nbytes())
            storage.copy_(values)

        self.undo = bring_back if self.rng.random() < 0.3 else bring_back()

    def change_dtype(self, p, group):
        p.data = p.data.to(self.rng.choice(DTYPES), copy=True)

    def change_shape(self, p, group):
        p.data = self.random(self.rng.choice(self.shapes), p.dtype)

    def tie(self, p, group):
        other = self.rng.choice(parameters_of(self.opt))
        p.data, p.is_tied, other.is_tied = other.data, True, True
        self.opt.state.pop(p, None)

    def change_option(self, p, group):
        key, values = self.rng.choice(list((OPTIONS | RULES[self.rule]).items()))
        before, group[key] = group.get(key), copy.copy(self.rng.choice(values))
        if group[key] == "fast":
            self.undo = lambda: group.update(lr=before)

    def edit_option_in_place(self, p, group):
        if isinstance(group.get("betas"), list):
            group["betas"][0] = self.rng.choice([0.3, 0.6])
        elif isinstance(group["lr"], torch.Tensor):
            group["lr"].mul_(0.5)
        else:
            group["lr"] = torch.tensor(0.02, device=self.device)

    def drop_option(self, p, group):
        group.pop(self.rng.choice(list(OPTIONS)[2:]), None)

    def change_rule(self, p, group):
        if self.rule in ("adamw", "lamb"):
            group["rule"] = self.rng.choice(["adamw", "lamb"])

    def add_group(self, p, group):
        self.opt.add_param_group({"params": self.parameters(1)})

    def regroup(self, p, group):
        source = self.rng.choice(self.opt.param_groups)["params"]
        if source:
            group["params"].insert(0, source.pop())

    def reorder_groups(self, p, group):
        self.opt.param_groups = self.opt.param_groups[::-1]

    def replace_parameter(self, p, group):
        if group["params"]:
            self.opt.state.pop(group["params"][0], None)
            group["params"][0] = self.parameters(1)[0]

    def replace_state(self, p, group):
        self.opt.state[p] = {key: self.moved(entry) for key, entry in self.opt.state.pop(p, {}).items()}

    def drop_state(self, p, group):
        state = self.opt.state.get(p, {})
        for key in self.rng.sample(sorted(state), self.rng.choice([len(state), min(1, len(state))])):
            del state[key]

    def load(self, p, group):
        self.opt.load_state_dict(copy.deepcopy(self.opt.state_dict()))

    EDITS = (
        *(swap_data, transpose_memory, move_storage, change_dtype, change_shape, tie, replace_parameter),
        *(change_option, change_option, change_option, edit_option_in_place, drop_option, change_rule),
        *(add_group, regroup, reorder_groups, replace_state, drop_state, load),
    )

    def forget(self):
        """A new engine and driver, which have only the run's progress."""
        self.opt.__setstate__(self.opt.__getstate__())
        self.opt._last_driver = None

    def give_gradients(self):
        missing = self.rng.choice([0, 0, 0.4])
        for p in parameters_of(self.opt):
            p.grad, p.grad_dtype = None, None
            if self.rng.random() >= missing:
                p.grad = self.random(p.shape, self.rng.choice([p.dtype, p.dtype, torch.float32]))

    def edit_and_step(self):
        """Returns the metrics or the error."""
        if self.forgets:
            self.forget()
        edit = self.rng.choice(self.EDITS)
        try:
            edit(self, self.rng.choice(parameters_of(self.opt)), self.rng.choice(self.opt.param_groups))
            self.give_gradients()
            self.opt.step()
            return edit.__name__, str(self.opt.metrics())
        except ValueError as error:
            if self.undo is None and self.rng.random() < 0.8:
                self.opt.state.clear()
                for p in parameters_of(self.opt):
                    p.data = p.data.bfloat16()
            return edit.__name__, error.args
        finally:
            if self.undo is not None:
                self.undo = self.undo()


def check(rule, seed, device):
    hosts, outcomes = [Host(rule, seed, device, forgets) for forgets in (False, True)], []
    for number in range(60):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            kept, forgotten = (host.edit_and_step() for host in hosts)
        assert kept == forgotten, f"seed {seed}, step {number}"
        assert_same_bits(*(snapshot(host.opt) for host in hosts))
        outcomes.append(isinstance(kept[1], str))
    return outcomes


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 24), marks=pytest.mark.slow)], ids=str)
def test_a_history_of_edits_gives_the_bits_and_errors_of_a_table_that_always_misses(rule, seeds, device):
    taken = [outcome for seed in seeds for outcome in check(rule, seed, device)]
    assert 0.6 * len(taken) < sum(taken) < len(taken)
