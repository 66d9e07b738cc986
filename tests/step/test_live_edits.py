"""What programs do to a running optimizer, and torch's optimizers take."""

import copy

import pytest
import torch

import ranks
import schuss
from support import assert_near, assert_same_bits, give_gradients, random_parameters, snapshot, twins_of


def take_steps(opt, params, steps):
    for step in steps:
        torch.manual_seed(step)
        give_gradients(params)
        opt.step()


def transposed(x):
    return x.mT.contiguous().mT


@pytest.mark.parametrize("layout", [torch.clone, transposed])
@pytest.mark.parametrize("value", [0.0, 0.25])
@pytest.mark.parametrize("state_dtype", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_moments_assigned_in_the_parameters_dtype_act_as_loaded_ones(
    dtype, state_dtype, value, layout, device
):
    start = layout(torch.randn(64, 96).to(device, dtype))
    found = []
    for assigns in (True, False):
        p = torch.nn.Parameter(start.clone())
        opt = schuss.AdamW([p], lr=0.01, state_dtype=state_dtype)
        take_steps(opt, [p], range(2))
        saved = opt.state_dict()
        if not assigns:
            saved["state"][0] = {key: entry for key, entry in opt.state[p].items() if "_scale" not in key}
        saved["state"][0].update({key: torch.full_like(p, value) for key in ("exp_avg", "exp_avg_sq")})
        if not assigns:
            opt.load_state_dict(saved)
        take_steps(opt, [p], range(2, 4))
        found.append(snapshot(opt))
    assert_same_bits(*found)


def test_a_product_of_8_bit_codes_is_not_taken_for_moments(device):
    params = random_parameters([(64, 64)], device)
    opt = schuss.AdamW(params, state_dtype="int8")
    take_steps(opt, params, range(1))
    opt.state[params[0]]["exp_avg"] = opt.state[params[0]]["exp_avg"] * 0.5
    before = snapshot(opt)
    with pytest.raises(ValueError, match=r"'exp_avg' of parameter 0.*plain_state_dict"):
        opt.step()
    assert_same_bits(snapshot(opt), before)


def _zero_the_moments():
    for kind in ("zero", "fsdp"):
        found = []
        for assigns in (True, False):
            torch.manual_seed(0)
            model, opt = ranks.run(kind, torch.bfloat16, state_dtype="int8")
            ranks.take_steps(opt, range(2))
            for p in model.parameters():
                for key in ("exp_avg", "exp_avg_sq"):
                    opt.state[p][key] = torch.zeros_like(p) if assigns else opt.state[p][key].zero_()
            ranks.take_steps(opt, range(2, 4))
            found.append(ranks.everything(opt))
        assert_same_bits(*found)


def test_sharded_moments_may_be_assigned_too():
    ranks.on_ranks(2, _zero_the_moments)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_schedule_may_run_a_little_below_zero_and_resume_there(as_tensor, device):
    params = random_parameters([(8, 8)], device)
    twins = twins_of(params)
    ours, theirs = schuss.AdamW(params), torch.optim.AdamW(twins)
    for value in (2**-7, 0.0, -(2**-10), -(2**-9)):
        ours.param_groups[0].update(lr=torch.tensor(value) if as_tensor else value, weight_decay=value)
        theirs.param_groups[0].update(lr=value, weight_decay=value)
        give_gradients(params, twins)
        ours.step()
        theirs.step()
        saved, ours = ours.state_dict(), schuss.AdamW(params)
        ours.load_state_dict(saved)
    assert_near(params, twins)


@pytest.mark.parametrize("rule", ["adamwschedulefree", "lamb", "lion", "muon", "soap", "galore_adamw"])
def test_every_family_of_rules_takes_a_rate_below_zero(rule):
    params = random_parameters([(8, 8)])
    opt = schuss.Optimizer(params, rule=rule, lr=0.01, **({"rank": 2} if rule == "galore_adamw" else {}))
    opt.train()
    take_steps(opt, params, range(2))
    before = params[0].detach().clone()
    opt.param_groups[0]["lr"] = -1e-9
    take_steps(opt, params, [2])
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    assert opt.metrics()["lr"] == -1e-9
    torch.testing.assert_close(params[0].detach(), before, rtol=0, atol=0.01)


class Sharing(torch.optim.Optimizer):
    """As SAM and Lookahead are written: it shares groups and state, and saves and loads by torch's code."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.state, self.param_groups = inner, inner.state, inner.param_groups

    def step(self):
        self.inner.step()

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.inner.state, self.inner.param_groups = self.state, self.param_groups


@pytest.mark.filterwarnings("ignore:.*(cast to torch.bfloat16|currently casts)")
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 0), (torch.bfloat16, 2**-6)])
def test_a_wrapper_that_shares_groups_and_state_resumes_the_schedule(dtype, atol):
    def make(params):
        return Sharing(schuss.AdamW(params, lr=0.1, schedule={"name": "cosine", "total_steps": 6}))

    params = random_parameters([(4, 4)], dtype=dtype)
    straight = make(params)
    take_steps(straight, params, range(3))
    twins = copy.deepcopy(params)
    resumed = make(twins)
    resumed.load_state_dict(copy.deepcopy(straight.state_dict()))
    for opt, own in ((straight, params), (resumed, twins)):
        take_steps(opt, own, range(3, 5))
    assert resumed.inner.metrics() == straight.inner.metrics()
    # torch's loader rounds the state to bf16 and spoils the master, which may cost a weight its last bit.
    torch.testing.assert_close(twins, params, rtol=0, atol=atol)


@pytest.mark.filterwarnings("ignore:.*currently casts")
def test_a_wrapper_that_loses_a_rules_counters_is_refused():
    params = random_parameters([(4, 4)])
    saver, loader = (Sharing(schuss.AdamWScheduleFree(params)) for _ in range(2))
    saver.inner.train()
    take_steps(saver, params, range(2))
    loader.load_state_dict(saver.state_dict())
    with pytest.raises(ValueError, match="Have the wrapper call"):
        loader.step()
