"""What is particular to single rules: known answers, modes, the Hessian, and options that are refused."""

import copy
import warnings

import pytest
import torch

import formulas
import schuss
from pointwise_rules import Rule, advance, assert_follows_formula, parameters, run, set_gradients
from support import assert_same_bits, parameters_of, snapshot

_FREE = {"warmup_steps": 2, "r": 0.5}
_ABSOLUTE = {"relative_step": False, "scale_parameter": False}

# What each rule's upstream code makes of the problem below in float64. DeepSpeed's LAMB runs only on CUDA,
# so its row is its kernel's formula worked through.
KNOWN_ANSWERS = [
    ("sgd", {"momentum": 0.9, "dampening": 0.5}, (0.79775100, -1.57837700, 0.48455738, -0.59808000)),
    (
        "apex.sgd",
        {"momentum": 0.9, "nesterov": True, "maximize": True},
        (1.21088174, -2.34784847, 0.34783697, 0.84853618),
    ),
    ("adam", {}, (0.78150440, -1.73598439, 0.35090285, -0.25354441)),
    ("adamw", {}, (0.78011048, -1.69202266, 0.44290857, -0.25167451)),
    ("apex.adam", {}, (0.78011048, -1.69202266, 0.44290857, -0.25167451)),
    ("skip_step_adamw", {}, (0.78011048, -1.69202266, 0.44290857, -0.25167451)),
    ("lionw", {}, (0.87128900, -1.84358800, 0.48614950, -0.29701000)),
    ("skip_step_lion", {}, (0.87128900, -1.84358800, 0.48614950, -0.29701000)),
    ("sophiag", {}, (0.96407907, -1.93617760, 0.48381207, -0.00286234)),
    ("adamwschedulefree", _FREE, (0.90521102, -1.85052158, 0.44532534, -0.09278570)),
    ("sgdschedulefree", _FREE, (0.92289140, -1.84619240, 0.50900368, -0.15893263)),
    ("apex.lamb", {}, (0.74170429, -1.59117041, 0.41348135, -0.34632307)),
    ("ipex.lamb", {}, (0.70876377, -1.60071030, 0.43711901, -0.33014060)),
    ("ipex.fusedlamb", {}, (0.70876377, -1.60071030, 0.43711901, -0.33014060)),
    ("ds.fusedlamb", {}, (0.92275473, -1.90061544, 0.48544553, -0.09554066)),
    ("adafactor", _ABSOLUTE, (0.74193331, -1.83327885, 0.48827657, -0.13836663)),
    ("adafactor", {"lr": None, "beta1": 0.9}, (0.99121860, -1.98935973, 0.49682941, -0.00359983)),
    ("torch.adafactor", {}, (0.72177643, -1.81627750, 0.47929531, -0.15222035)),
    ("ademamix", {}, (0.77993571, -1.69178806, 0.44287730, -0.25192313)),
]


def three_steps(name, options, device):
    p = torch.nn.Parameter(torch.tensor([[1, -2], [0.5, 0]], device=device))
    opt = schuss.Optimizer([p], name, **{"lr": 0.1, "weight_decay": 0.1, **options})
    opt.train()
    for grad in ((0.5, -1, 0, 2), (-0.25, -1, 1, 0.5), (1, 0.5, -2, 0.25)):
        p.grad = torch.tensor(grad, device=device).view(2, 2)
        advance(opt)
    return p, opt


@pytest.mark.parametrize(("name", "options", "answer"), KNOWN_ANSWERS, ids=[row[0] for row in KNOWN_ANSWERS])
def test_three_steps_give_the_known_answer(name, options, answer, device):
    p, _ = three_steps(name, options, device)

    assert p.flatten().tolist() == pytest.approx(answer, abs=5e-7)


def test_eval_gives_the_known_average(device):
    p, opt = three_steps("adamwschedulefree", _FREE, device)

    opt.eval()

    assert p.flatten().tolist() == pytest.approx((0.91270701, -1.84947095, 0.43899625, -0.09155345), abs=5e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"adam_w_mode": False},
        {"correction_outside": True, "min_coeff": 0.01, "max_coeff": 10, "eps": 1e-8},
        {"correction_outside": True, "bias_correction": False, "min_coeff": 2.0},
        {"eps_inside_sqrt": True, "eps": 0.1, "max_coeff": 0.5},
    ],
    ids=str,
)
def test_the_lamb_forms_that_timm_lacks_follow_the_formula(options, device):
    assert_follows_formula(Rule("lamb", schuss.Lamb, formulas.lamb, options), parameters(device), 100)


@pytest.mark.parametrize("to_none", [True, False])
def test_lamb_clears_gradients_as_set_grad_none_says(to_none):
    opt = run(copy.deepcopy(schuss.Lamb(parameters(), set_grad_none=to_none)), [0])

    opt.zero_grad()

    assert all(p.grad is None if to_none else not p.grad.any() for p in parameters_of(opt))


def test_a_saved_limit_of_zero_leaves_lamb_clipping_as_configured():
    saved = run(schuss.Lamb(parameters()), [0]).state_dict()
    saved["param_groups"][0]["max_grad_norm"] = 0.0
    opt = schuss.Lamb(parameters(), max_grad_norm=2.0)

    opt.load_state_dict(saved)

    assert opt.param_groups[0]["max_grad_norm"] == 2.0


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (schuss.Lamb, {"amsgrad": True}, "'amsgrad'"),
        (schuss.Lamb, {"min_coeff": 2, "max_coeff": 1}, "'min_coeff' is above"),
        (schuss.Lamb, {"max_grad_norm": 0}, "None turns it off"),
        (schuss.SophiaG, {"rho": -1}, "'rho'"),
        (schuss.SophiaG, {"bs": 0}, "'bs'"),
        (schuss.AdamWScheduleFree, {"betas": (0, 0.9)}, "'betas' starts with 0"),
        (schuss.SGDScheduleFree, {"momentum": 1}, "'momentum'"),
        (schuss.Adafactor, {"lr": 0.1}, "'relative_step' picks the rate"),
        (schuss.Adafactor, {"relative_step": False}, "'lr' is None"),
        (schuss.Adafactor, {"lr": 0.1, "relative_step": False, "warmup_init": True}, "'warmup_init'"),
        (schuss.Adafactor, {"eps": (None, 1e-3)}, "'eps"),
        (schuss.Adafactor, {"torch_form": True, "eps": 1e-3}, "'eps'"),
        (schuss.Rprop, {"step_sizes": (1, 0.1)}, "'step_sizes'"),
        (schuss.AdEMAMix, {"betas": (0.9, 0.999)}, "'betas' must be a list of three"),
        (schuss.AdEMAMix, {"betas": (0, 0.9, 0.99), "t_beta3": 9}, "'t_beta3'"),
        (schuss.AdEMAMix, {"optim_bits": 4}, "'optim_bits'"),
        (schuss.AdEMAMix, {"min_8bit_size": 1}, "'min_8bit_size'"),
        (schuss.AdEMAMix, {"is_paged": True}, "'is_paged'"),
        (schuss.Optimizer, {"rule": "stableadamw", "decouple_lr": True}, "'max_lr'"),
        (schuss.RAdamScheduleFree, {"warmup_steps": 5}, "'warmup_steps'"),
        (schuss.Prodigy, {"slice_p": 11}, "'slice_p'"),
        (schuss.Prodigy, {"growth_rate": 0.5}, "'growth_rate'"),
        (schuss.Prodigy, {"in_backward": True}, "'prodigy' .* cannot go with 'in_backward'"),
    ],
)
def test_a_bad_option_is_refused_by_name(cls, options, message):
    with pytest.raises(ValueError, match=message):
        cls(parameters(), **options)


@pytest.mark.parametrize("state_dtype", ["bf16", "int8"])
def test_centered_rmsprop_takes_no_huge_step_when_narrow_state_loses_the_variance(state_dtype, device):
    (p,) = parameters(device, [(16, 256)])
    opt = schuss.RMSprop([p], lr=1e-3, alpha=0.9, centered=True, state_dtype=state_dtype)
    for step in range(100):
        p.grad = torch.full_like(p, 1 + 0.2 * (-1) ** step)
        before = p.detach().clone()
        opt.step()
        # The variance is at least 0.09 (g - a)^2. A variance of 0 would give a step of 1e5.
        assert (p - before).abs().max() < 100


def test_stableadamw_takes_optimis_words_for_engine_options():
    defaults = schuss.StableAdamW(parameters(), 0.1, kahan_sum=False, gradient_release=True).defaults

    assert (defaults["master"], defaults["in_backward"]) == ("none", True)


def in_training(params, **options):
    opt = schuss.AdamWScheduleFree(params, **options)
    opt.train()
    return opt


@pytest.mark.parametrize("cls", [schuss.AdamWScheduleFree, schuss.SGDScheduleFree])
def test_a_step_in_eval_mode_is_refused_and_changes_nothing(cls, device):
    opt = cls(parameters(device))
    with pytest.raises(ValueError, match=r"eval mode\. Call train\(\)"):
        run(opt, [0])
    opt.train()
    run(opt, range(3)).eval()
    before = snapshot(opt)

    with pytest.raises(ValueError, match="eval mode"):
        run(opt, [3])

    assert_same_bits(snapshot(opt), before)
    assert opt.state_dict()["param_groups"][0]["k"] == 3


def test_switching_to_the_present_mode_does_nothing(device):
    opt = run(in_training(parameters(device)), range(3))
    for switch in (opt.eval, opt.train):
        other_mode = snapshot(opt)
        switch()
        once = snapshot(opt)
        switch()

        assert not torch.equal(once["0.weight"], other_mode["0.weight"])
        assert_same_bits(snapshot(opt), once)


def test_the_mode_is_saved_in_the_state_dict(device):
    opt = run(in_training(parameters(device)), range(3))
    opt.eval()
    resumed = in_training(copy.deepcopy(parameters_of(opt)))

    resumed.load_state_dict(opt.state_dict())

    resumed.train()
    opt.train()
    assert_same_bits(snapshot(run(resumed, [3])), snapshot(run(opt, [3])))


def test_a_switch_passes_over_weights_that_were_never_updated(device):
    params = parameters(device)
    opt = in_training(params, skip_nonfinite=True)
    params[0].grad = torch.full_like(params[0], torch.nan)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "schuss skipped")
        opt.step()
        opt.eval()

    for p, start in zip(params, parameters(device), strict=True):
        assert_same_bits(p, start)


def test_each_operation_reaches_only_the_groups_that_have_it(device):
    shapes = [(3, 5)] * 3
    named = list(zip("abc", parameters(device, shapes), strict=True))
    groups = [{"match": "b", "rule": "adamwschedulefree"}, {"match": "c", "rule": "sophiag"}]
    mixed = schuss.build(named, {"lr": 0.01, "weight_decay": 0.1, "groups": groups})
    classes = (schuss.AdamW, schuss.AdamWScheduleFree, schuss.SophiaG)
    twins = parameters(device, shapes)
    apart = [cls([p], lr=0.01, weight_decay=0.1) for cls, p in zip(classes, twins, strict=True)]

    for params, optimizers in ((parameters_of(mixed), [mixed]), (twins, apart)):
        for step in range(3):
            set_gradients(params, step)
            for opt in optimizers:
                opt.train()
                advance(opt)
                opt.eval()

    for p, twin in zip(parameters_of(mixed), twins, strict=True):
        assert_same_bits(p, twin)


def test_refreshing_the_hessian_moves_neither_weights_nor_schedules(device):
    params = parameters(device)
    opt = run(schuss.SophiaG(params, schedule={"name": "cosine", "total_steps": 5}), range(2))
    before, progress = snapshot(opt), opt.state_dict()["param_groups"][0]["progress"]

    opt.update_hessian()

    changed = {key for key, value in snapshot(opt).items() if not torch.equal(value, before[key])}
    assert changed == {f"{number}.hessian" for number in range(len(params))}
    assert opt.state_dict()["param_groups"][0]["progress"] == progress


def test_a_bad_batch_size_is_refused_and_not_kept():
    opt = run(schuss.SophiaG(parameters(), bs=64), [0])

    with pytest.raises(ValueError, match="'bs'"):
        opt.step(bs=-1)

    assert opt.param_groups[0]["bs"] == 64


def test_a_batch_size_that_comes_after_the_updates_in_backward_is_refused():
    params = parameters()
    opt = schuss.SophiaG(params, bs=64, in_backward=True)
    sum(p.sum() for p in params).backward()

    with pytest.raises(ValueError, match="'bs' too late"):
        opt.step(bs=32)
    opt.step(bs=64)

    assert opt.state[params[0]]["step"] == 1


@pytest.mark.parametrize(("rule", "refresh", "count"), [("sophiag", 0, 1), ("sophiag", 1, 0), ("lion", 0, 0)])
def test_sophia_warns_once_if_its_hessian_is_never_refreshed(rule, refresh, count, recwarn):
    params = parameters(shapes=[(3,)])
    opt = schuss.Optimizer(params, rule)
    set_gradients(params, 0)

    for step in range(250):
        opt.step()
        if refresh and step == 50:
            opt.update_hessian()

    assert sum("only sign descent" in str(warning.message) for warning in recwarn) == count
