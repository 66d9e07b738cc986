"""The rules beside the packages that people use for them."""

import copy
import inspect
import sys
from dataclasses import dataclass, field

import pytest
import torch

import schuss
from pointwise_rules import parameters, run, set_gradients
from support import assert_same_bits, parameters_of, snapshot, twins_of


@dataclass(frozen=True)
class Pair:
    ours: type
    theirs: str
    options: dict = field(default_factory=dict)  # for both
    only_ours: dict = field(default_factory=dict)
    only_theirs: dict = field(default_factory=dict)

    def their_class(self):
        module, _, name = self.theirs.rpartition(".")
        with pytest.MonkeyPatch.context() as patch:
            if module == "optimi":  # whose import fails with triton and no GPU
                patch.setitem(sys.modules, "triton", None)
            return getattr(pytest.importorskip(module), name)

    def make_theirs(self, params):
        return ready(self.their_class()(params, **self.options, **self.only_theirs))

    def make_ours(self, params):
        return ready(self.ours(params, **self.options, **self.only_ours))


def ready(opt):
    getattr(opt, "train", lambda: None)()
    return opt


def lamb(options=None, ours=None, theirs=None):
    return Pair(schuss.Lamb, "timm.optim.Lamb", {"lr": 0.01, **(options or {})}, ours or {}, theirs or {})


def adafactor(**options):
    return Pair(schuss.Adafactor, "transformers.optimization.Adafactor", options)


def torch_adafactor(options=None, ours=None, theirs=None):
    ours = {"torch_form": True, **(ours or {})}
    return Pair(schuss.Adafactor, "torch.optim.Adafactor", options or {}, ours, theirs or {})


def schedule_free(cls, **options):
    return Pair(cls, f"schedulefree.{cls.__name__}", options)


def ademamix(**options):
    return Pair(schuss.AdEMAMix, "bitsandbytes.optim.AdEMAMix", {"lr": 0.01, **options})


def stable(**options):
    return Pair(schuss.StableAdamW, "optimi.StableAdamW", {"lr": 0.01, **options})


def prodigy(**options):
    """Random gradients would leave `d` at `d0`, but for the large `d_coef`."""
    return Pair(
        schuss.Prodigy, "prodigyopt.Prodigy", {"d0": 0.01, "d_coef": 100.0, "growth_rate": 1.01, **options}
    )


_FREE = {"lr": 0.01, "weight_decay": 0.1, "warmup_steps": 60, "r": 0.5, "weight_lr_power": 1.0}
PAIRS = {
    "lamb": lamb(),
    "lamb-no-decay": lamb({"weight_decay": 0, "max_grad_norm": None}),
    "lamb-always": lamb({"weight_decay": 0}, {"use_nvlamb": True}, {"always_adapt": True}),
    "lamb-plain": lamb({"bias_correction": False, "grad_averaging": False, "betas": (0.8, 0.9)}),
    "lamb-capped": lamb({}, {"max_coeff": 1.0}, {"trust_clip": True}),
    "sophiag": Pair(schuss.SophiaG, "sophia_opt.SophiaG", {"lr": 0.01}),
    "sophiag-maximize": Pair(schuss.SophiaG, "sophia_opt.SophiaG", {"rho": 1e-3, "maximize": True}),
    "adamwschedulefree": schedule_free(schuss.AdamWScheduleFree),
    "adamwschedulefree-warm": schedule_free(schuss.AdamWScheduleFree, betas=(0.8, 0.9), **_FREE),
    "sgdschedulefree": schedule_free(schuss.SGDScheduleFree, lr=0.01),
    "sgdschedulefree-warm": schedule_free(schuss.SGDScheduleFree, momentum=0.5, **_FREE),
    "adafactor": adafactor(),
    "adafactor-warm": adafactor(warmup_init=True, scale_parameter=False),
    "adafactor-trainer": adafactor(lr=0.01, relative_step=False, scale_parameter=False, weight_decay=0.1),
    "adafactor-momentum": adafactor(beta1=0.9, weight_decay=0.1, clip_threshold=0.5, decay_rate=-0.5),
    "torch.adafactor": torch_adafactor(),
    "torch.adafactor-capped": torch_adafactor(
        {"lr": 0.11, "eps": (None, 2.0), "weight_decay": 0.1, "maximize": True},
        {"clip_threshold": 1.02, "decay_rate": -0.5},
        {"d": 1.02, "beta2_decay": -0.5},
    ),
    "torch.adafactor-floor": torch_adafactor({"eps": (1.1, 1e-3)}),
    "radamschedulefree": schedule_free(schuss.RAdamScheduleFree, lr=0.05, weight_decay=0.1),
    "radamschedulefree-sgd": schedule_free(
        schuss.RAdamScheduleFree, betas=(0.8, 0.9), r=0.5, weight_decay=0.1, silent_sgd_phase=False
    ),
    "ademamix": ademamix(),
    "ademamix-ramps": ademamix(betas=(0.8, 0.9, 0.99), alpha=8.0, t_alpha=30, t_beta3=60, weight_decay=0.1),
    "stableadamw": stable(),
    "stableadamw-decoupled": stable(betas=(0.8, 0.9), decouple_lr=True, weight_decay=5e-4),
    "prodigy": prodigy(weight_decay=0.1),
    "prodigy-corrected": prodigy(use_bias_correction=True, safeguard_warmup=True, beta3=0.9, eps=0.1),
    "prodigy-plain": prodigy(betas=(0.0, 0.9), decouple=False, weight_decay=0.01, lr=0.5),
}
every_pair = pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)


def train(opt, steps):
    for step in steps:
        set_gradients(parameters_of(opt), step)
        if step % 10 == 0 and hasattr(opt, "update_hessian"):
            opt.update_hessian()
        opt.step()
    return opt


def assert_close(ours, theirs):
    """Each side rounds a weight a few times a step. Over 100 steps that stays below 1e-5 of the largest."""
    for p, q in zip(parameters_of(ours), parameters_of(theirs), strict=True):
        torch.testing.assert_close(p.cpu(), q, rtol=0, atol=1e-5 * max(1, q.abs().max().item()))


@every_pair
def test_100_steps_follow_the_package(pair, device):
    theirs = train(pair.make_theirs(parameters()), range(100))
    ours = train(pair.make_ours(parameters(device)), range(100))

    assert_close(ours, theirs)
    if hasattr(theirs, "eval"):
        ours.eval()
        theirs.eval()
        assert_close(ours, theirs)


@every_pair
def test_a_run_goes_on_from_the_state_dict_of_the_package(pair, device):
    theirs = train(pair.make_theirs(parameters()), range(45))
    ours = pair.ours([torch.nn.Parameter(p.detach().to(device, copy=True)) for p in parameters_of(theirs)])
    saved = theirs.state_dict()
    keys = [set(own) for own in (*saved["state"].values(), *saved["param_groups"])]

    ours.load_state_dict(saved)

    assert [set(own) for own in (*saved["state"].values(), *saved["param_groups"])] == keys
    assert_close(train(ours, range(45, 70)), train(theirs, range(45, 70)))
    resumed = pair.ours(copy.deepcopy(parameters_of(ours)))
    resumed.load_state_dict(ours.state_dict())
    assert_same_bits(snapshot(run(resumed, [70])), snapshot(run(ours, [70])))


@pytest.mark.parametrize(
    "name", [name for name in PAIRS if name.startswith(("radam", "ade", "stable", "pro"))]
)
@pytest.mark.parametrize("steps", [0, 45])
def test_the_package_goes_on_from_our_plain_state_dict(name, steps, device):
    ours = train(PAIRS[name].make_ours(parameters(device)), range(steps))
    theirs = PAIRS[name].their_class()(twins_of(parameters_of(ours)), lr=0.3)

    theirs.load_state_dict(ours.plain_state_dict())

    assert_close(train(ours, range(45, 70)), train(theirs, range(45, 70)))


def test_a_fresh_schedule_free_checkpoint_loads():
    theirs, ours = (
        PAIRS["radamschedulefree"].make_theirs(parameters()),
        schuss.RAdamScheduleFree(parameters()),
    )

    ours.load_state_dict(theirs.state_dict())

    assert_close(train(ours, range(9)), train(theirs, range(9)))


def test_both_moments_come_out_of_the_8_bit_stack_of_bitsandbytes():
    pair = ademamix(optim_bits=8, betas=(0.5, 0.9, 0.9))
    theirs = train(pair.make_theirs(parameters()), range(5))
    exact = train(ademamix(betas=(0.5, 0.9, 0.9)).make_ours(parameters()), range(5))
    ours = schuss.AdEMAMix(parameters())

    ours.load_state_dict(theirs.state_dict())

    loaded, wanted = snapshot(ours), snapshot(exact)
    for key in ("0.exp_avg", "0.exp_avg_slow", "0.exp_avg_sq"):
        assert (loaded[key] - wanted[key]).norm() < 0.05 * wanted[key].norm()  # five roundings to 8 bits
    assert snapshot(train(pair.make_ours(parameters()), [0]))["0.exp_avg_slow"].dtype == torch.uint8


@pytest.mark.parametrize(
    "name",
    [
        "sophiag",
        "adamwschedulefree",
        "sgdschedulefree",
        "adafactor",
        "radamschedulefree",
        "ademamix",
        "prodigy",
    ],
)
def test_a_class_has_the_arguments_and_defaults_of_the_package(name):
    def arguments(cls):
        return [(p.name, p.default, p.kind) for p in inspect.signature(cls).parameters.values()]

    theirs = arguments(PAIRS[name].their_class())

    assert arguments(PAIRS[name].ours)[: len(theirs)] == theirs


@pytest.mark.parametrize("name", ["lamb", "sophiag", "adamwschedulefree", "sgdschedulefree"])
def test_the_state_has_the_names_and_shapes_of_the_package(name):
    def shapes(opt):
        return {key: value.shape for key, value in snapshot(train(opt, [0])).items() if "step" not in key}

    assert shapes(PAIRS[name].make_ours(parameters())) == shapes(PAIRS[name].make_theirs(parameters()))


@pytest.mark.parametrize("name", ["ipex.lamb", "ipex.fusedlamb"])
def test_the_ipex_names_follow_timm_set_up_as_ipex(name, device):
    as_ipex = lamb(theirs={"always_adapt": True, "max_grad_norm": None, "eps": 1e-8, "weight_decay": 0})
    theirs = train(as_ipex.make_theirs(parameters()), range(100))

    assert_close(train(schuss.Optimizer(parameters(device), name, lr=0.01), range(100)), theirs)


def test_a_transformers_checkpoint_brings_its_form_along():
    theirs = train(adafactor().make_theirs(parameters()), range(3))
    ours = schuss.Adafactor(copy.deepcopy(parameters_of(theirs)), torch_form=True)

    ours.load_state_dict(theirs.state_dict())

    assert_close(train(ours, range(3, 9)), train(theirs, range(3, 9)))


@pytest.mark.parametrize("option", ["caution", "decoupled_decay"])
def test_a_timm_checkpoint_of_another_rule_is_refused(option):
    theirs = train(lamb(theirs={option: True}).make_theirs(parameters()), [0])
    ours = train(schuss.Lamb(parameters()), [1])
    before = snapshot(ours)

    with pytest.raises(ValueError, match=f"group 0 .* timm's '{option}'"):
        ours.load_state_dict(theirs.state_dict())
    assert_same_bits(snapshot(ours), before)


def test_a_sophia_checkpoint_without_a_hessian_starts_one():
    theirs = train(PAIRS["sophiag"].make_theirs(parameters()), range(3))
    for state in theirs.state.values():
        del state["hessian"]
    ours = schuss.SophiaG(copy.deepcopy(parameters_of(theirs)))

    ours.load_state_dict(theirs.state_dict())

    assert_close(train(ours, range(8, 13)), train(theirs, range(8, 13)))


def test_sophia_takes_the_batch_size_for_one_step_as_the_package_does(device):
    theirs, ours = PAIRS["sophiag"].make_theirs(parameters()), PAIRS["sophiag"].make_ours(parameters(device))
    for opt in (ours, theirs):
        train(opt, [0]).step(bs=480)
        opt.step(None, 64)
        opt.step()

    assert_close(ours, theirs)


def test_schedule_free_follows_the_package_under_a_torch_scheduler(device):
    pair = PAIRS["adamwschedulefree-warm"]
    theirs, ours = pair.make_theirs(parameters()), pair.make_ours(parameters(device))
    for opt in (ours, theirs):
        scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: step % 7 / 6)
        for step in range(20):
            train(opt, [step])
            scheduler.step()

    assert_close(ours, theirs)
    saved = ours.state_dict()["param_groups"][0]
    for key in ("k", "weight_sum", "lr_max", "scheduled_lr", "train_mode"):
        assert saved[key] == pytest.approx(theirs.param_groups[0][key], rel=1e-12)
