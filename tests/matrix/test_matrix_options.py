"""The matrix rules' options: each has an effect, bad ones are refused, and state can be narrow."""

import copy
import functools

import pytest
import torch
from matrix_rules import LARGE, RULES, assert_same_course, error, errors, every_rule, parameters, run

import schuss
from schuss import _engine
from support import assert_same_bits, parameters_of, snapshot

# For each option, a value that is neither its default nor the table's. A flag that is missing is flipped.
OTHER_VALUES = {
    **{"lr": 0.02, "weight_decay": 0.5, "transposed": True, "split_sizes": (2, 4), "num_heads": 2},
    **{"momentum": 0.5, "mu": 0.5, "momentum_sum": True, "muon_beta2": 0.5, "epsilon": 50.0, "eps": 50.0},
    **{"ns_coefficients": "polar_express", "ns_steps": 2, "ns_dtype": "bf16"},
    **{"adjust_lr_fn": "match_rms_adamw", "adjust_lr": None, "rank_fraction": 0.1, "rank_multiple_of": 5},
    **{"betas": (0.5, 0.6), "precondition_frequency": 2, "start_preconditioning_step": 5},
    **{"max_preconditioner_dim": 3, "grafting_config": None, "use_merge_dims": False},
    **{"use_bias_correction": False, "use_decoupled_weight_decay": False, "correct_bias": False},
    **{"shampoo_beta": 0.5, "max_precond_dim": 3, "merge_dims": True, "normalize_grads": True},
    **{"precondition_1d": True, "rank": 1, "update_proj_gap": 2, "scale": 1.0, "proj_type": "full"},
    **{"fraction": 0.1, "ef_decay": 0.5},
    **{"clip_threshold": 0.1, "decay_rate": -0.1, "beta1": None, "scale_parameter": True},
}
_RELATIVE = {"lr": None, "relative_step": True}
# Options that show only beside others: those others, and the change.
BESIDE = {
    **{(name, "transposed"): ({"num_heads": 2}, {"transposed": True}) for name in RULES},
    ("muon", "momentum_sum"): ({"eps": 5.0}, {"momentum_sum": True}),
    ("dion2", "ns_coefficients"): ({}, {"ns_coefficients": "you"}),
    ("shampoo", "use_merge_dims"): ({"max_preconditioner_dim": 24}, {"use_merge_dims": False}),
    ("galore_adamw", "eps_before_correction"): ({"eps": 1.0}, {"eps_before_correction": False}),
    ("galore_adamw8bit", "eps_before_correction"): ({"eps": 1.0}, {"eps_before_correction": True}),
    ("galore_adafactor", "relative_step"): ({}, _RELATIVE),
    ("galore_adafactor", "warmup_init"): (_RELATIVE, {"warmup_init": True}),
    ("galore_adafactor", "eps"): ({}, {"eps": (10.0, 1e-3)}),
    ("galore_adafactor", "torch_form"): (
        {**_RELATIVE, "beta1": None, "scale_parameter": True},
        {"torch_form": True, "lr": 0.01},
    ),
}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_no_option_is_accepted_and_ignored(rule):
    @functools.cache
    def trained(options):
        shapes = [(6, 4), (6, 6, 2), *([(5,)] if rule.name == "soap" else [])]
        return run(rule.on("cpu", shapes, **{"flatten": False, **dict(options)}), range(6))

    for key, default in _engine.rule_defaults(rule.name).items():
        if key != "state_dtype":
            others, change = BESIDE.get((rule.name, key), ({}, {key: OTHER_VALUES.get(key, not default)}))
            plain, changed = (trained(tuple(options.items())) for options in (others, {**others, **change}))

            assert max(errors(changed, plain)) > 1e-3, key


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("muon", {"momentum": -1}, "'momentum'"),
        ("muon", {"adjust_lr_fn": "spectral"}, "'adjust_lr_fn'.*spectral_unclamped"),
        ("muon", {"ns_steps": 100}, "'ns_steps'"),
        ("muon", {"ns_steps": 2.5}, "'ns_steps'"),
        ("muon", {"ns_coefficients": (1, 2)}, "'ns_coefficients'.*three numbers"),
        ("muon", {"ns_coefficients": []}, "'ns_coefficients'.*three numbers"),
        ("muon", {"ns_coefficients": [(1, 2, 3), (1, 2)]}, "'ns_coefficients'.*three numbers"),
        ("muon", {"ns_coefficients": (1, 2, float("nan"))}, "'ns_coefficients'"),
        ("muon", {"ns_coefficients": "cubic"}, "'ns_coefficients'.*polar_express"),
        ("muon", {"ns_dtype": "fp8"}, "'ns_dtype'.*fp16"),
        ("muon", {"split_sizes": [2, 3], "num_heads": 2}, "'split_sizes' and 'num_heads'"),
        ("muon", {"split_sizes": []}, "'split_sizes'"),
        ("muon", {"split_sizes": [4, 0]}, "'split_sizes'"),
        ("muon", {"split_sizes": [1, 2]}, r"parameter 0 has shape \(4, 5\).*not the sum of 'split_sizes'"),
        ("muon", {"num_heads": 0}, "'num_heads'"),
        ("muon", {"num_heads": 2}, r"parameter 1 has shape \(5, 4\).*'num_heads' does not divide"),
        ("muon", {"flatten": "sometimes"}, "'flatten'"),
        ("dion", {"capturable": True}, "CUDA graph"),
        ("normuon", {"muon_beta2": 1}, "'muon_beta2'"),
        ("normuon", {"adjust_lr": "rms"}, "'adjust_lr'.*rms_norm"),
        ("dion", {"rank_fraction": 0}, "'rank_fraction'"),
        ("dion", {"rank_fraction": 128}, "'rank_fraction'"),
        ("dion", {"rank_multiple_of": 0}, "'rank_multiple_of'"),
        ("muon", {"beta2": 1}, "'beta2'"),
        ("muon", {"neuron_axis": "rows"}, "'neuron_axis'.*Set 'beta2'"),
        ("muon", {"ns_margin": 0.01}, "'ns_margin'"),
        ("muon", {"ns_coefficients": "deepseekv4"}, "Set 'ns_steps' to 10"),
        ("dion2", {"fraction": 0}, "'fraction'"),
        ("dion2", {"fraction": 1.5}, "'fraction'"),
        ("dion2", {"capturable": True}, "CUDA graph"),
        ("dion", {"mu": 1.5}, "'mu'"),
        ("shampoo", {"betas": (1, 0.9)}, "'betas'"),
        ("shampoo", {"epsilon": 0}, "'epsilon'"),
        ("shampoo", {"max_preconditioner_dim": 0}, "'max_preconditioner_dim'"),
        ("shampoo", {"precondition_frequency": 0}, "'precondition_frequency'"),
        ("shampoo", {"start_preconditioning_step": 2}, "'start_preconditioning_step' is below"),
        ("shampoo", {"grafting_config": "adam"}, "grafting_config"),
        ("shampoo", {"grafting_config": {"beta": 0.9}}, "grafting_config.*beta2"),
        ("shampoo", {"grafting_config": {"beta2": 1}}, "beta2"),
        ("soap", {"shampoo_beta": 1}, "'shampoo_beta'"),
        ("soap", {"precondition_frequency": 0}, "'precondition_frequency'"),
        ("galore_adamw", {"rank": None}, "no 'rank'"),
        ("galore_adamw", {"rank": 0}, "'rank'"),
        ("galore_adamw", {"rank": 0.25}, "'rank'"),
        ("galore_adamw", {"update_proj_gap": 0}, "'update_proj_gap'"),
        ("galore_adamw", {"proj_type": "both"}, "'proj_type'.*reverse_std"),
        ("galore_adamw8bit", {"rank": None}, "no 'rank'"),
        ("galore_adafactor", {"rank": None}, "no 'rank'"),
        ("galore_adafactor", {"lr": None}, "'lr' is None"),
        ("galore_adafactor", {"warmup_init": True}, "'warmup_init'"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else None,
)
def test_a_bad_option_is_refused_at_the_start_and_at_a_later_step(name, options, message):
    with pytest.raises(ValueError, match=message):
        RULES[name].on("cpu", **options)

    opt = run(RULES[name].on("cpu"), range(2))
    before = snapshot(opt)
    opt.param_groups[0].update(options)
    with pytest.raises(ValueError, match=message):
        opt.step()
    assert_same_bits(snapshot(opt), before)


@pytest.mark.parametrize("rank", [3, None])
def test_a_rate_beside_galore_adafactors_relative_step_is_refused(rank):
    matrix, other = parameters("cpu", [(4, 5), (4, 5)])
    groups = [{"params": [matrix], "rank": 3}, {"params": [other], "rank": rank, "lr": 0.1}]

    with pytest.raises(ValueError, match="'relative_step' picks the rate"):
        schuss.GaLoreAdafactor(groups)


@every_rule
def test_an_option_of_another_rule_is_refused(rule):
    with pytest.raises(ValueError, match="'amsgrad'"):
        rule.on("cpu", amsgrad=True)


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"shampoo", "soap"}))
@pytest.mark.parametrize(
    ("shape", "fix"), [((), "adamw"), ((5,), "adamw"), ((2, 3, 4), "Set 'flatten'")], ids=str
)
def test_what_is_no_matrix_is_refused_by_name(name, shape, fix):
    matrix, other = parameters("cpu", [(4, 5), shape])
    opt = RULES[name].make([("matrix", matrix)])

    with pytest.raises(ValueError, match=f'parameter "other" has shape.*{fix}'):
        opt.add_param_group({"params": [("other", other)]})
    assert len(opt.param_groups) == 1


@pytest.mark.parametrize("name", ["shampoo", "soap"])
def test_a_tensor_may_have_six_dimensions(name):
    opt = run(RULES[name].on("cpu", [(2,) * 6]), range(4))

    assert parameters_of(opt)[0].isfinite().all()
    with pytest.raises(ValueError, match="too many dimensions"):
        RULES[name].on("cpu", [(2,) * 7])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dion", {"rank_fraction": 1}),
        ("shampoo", {"max_preconditioner_dim": 3}),
        ("galore_adamw", {"rank": 2}),
        ("normuon", {"transposed": True}),
    ],
)
def test_an_option_that_the_state_was_not_made_for_is_refused(name, options):
    opt = run(RULES[name].on("cpu"), range(2))
    before = snapshot(opt)
    opt.param_groups[0].update(options)

    with pytest.raises(ValueError, match="parameter 0 has the state"):
        opt.step()
    assert_same_bits(snapshot(opt), before)


def test_the_decay_after_the_update_needs_a_decoupled_decay():
    with pytest.raises(ValueError, match="'decoupled_weight_decay'"):
        schuss.Adam(parameters("cpu"), decay_after_update=True)


def test_dions_first_q_follows_the_seed_and_leaves_torchs_generator_alone(device):
    before = torch.get_rng_state()
    one, same, other = (run(RULES["dion"].on(device, seed=seed), range(2)) for seed in (1, 1, 2))

    assert_same_bits(snapshot(one), snapshot(same))
    assert min(errors(one, other)) > 0.01
    assert torch.get_rng_state().equal(before)


def test_galore_keeps_its_projector_through_a_zero_gradient(device):
    opt = run(RULES["galore_adamw"].on(device), range(3))
    before = snapshot(opt)

    assert_same_bits(
        snapshot(run(opt, [3], torch.zeros_like))["0.projector_left"], before["0.projector_left"]
    )


def state_bytes(opt):
    return sum(entry.nbytes for entry in opt.state[parameters_of(opt)[0]].values() if entry.ndim > 0)


@pytest.mark.parametrize(
    ("name", "options", "values"),
    [
        ("muon", {}, 40 * 130),
        ("normuon", {}, 40 * 130 + 40),
        ("muon", {"beta2": 0.9}, 40 * 130 + 130),
        ("dion", {}, 40 * 130 + 40 * 20),
        ("dion2", {}, 40 * 130),
        ("shampoo", {"max_preconditioner_dim": 130}, 2 * (40 * 130 + 40**2 + 130**2)),
        ("soap", {}, 2 * (40 * 130 + 40**2 + 130**2)),
        ("galore_adamw", {}, 40 * 3 + 2 * 3 * 130),
        ("galore_adafactor", {"beta1": None}, 40 * 3 + 3 + 130),
        # Two moments of a byte each, with a scale for each row of 130.
        ("galore_adamw8bit", {}, 40 * 32 + 2 * (32 * 130 // 4 + 32)),
    ],
)
def test_the_state_has_the_size_that_the_manual_gives(name, options, values):
    assert state_bytes(run(RULES[name].on("cpu", LARGE, **options), [0])) == 4 * values


NARROW = [
    ("galore_adamw8bit", "int8", "exp_avg", {}),
    ("galore_adamw8bit", "bf16", "exp_avg_sq", {}),
    ("galore_adafactor", "int8", "exp_avg", {"rank": 32}),
    ("muon", "int8", "momentum_buffer", {}),
    ("normuon", "bf16", "momentum", {}),
    ("dion", "int8", "momentum", {}),
    ("dion", "bf16", "momentum", {}),
    ("dion2", "bf16", "momentum", {"fraction": 1}),
    ("shampoo", "int8", "adagrad", {"max_preconditioner_dim": 65}),
    ("shampoo", "bf16", "filtered_grad", {"max_preconditioner_dim": 65, "grafting_config": None}),
    ("soap", "int8", "exp_avg_sq", {"max_precond_dim": 64}),
    ("soap", "bf16", "exp_avg", {"max_precond_dim": 64}),
]


@pytest.mark.parametrize(("name", "narrow", "key", "options"), NARROW)
def test_narrow_state_stays_near_fp32s(name, narrow, key, options, device):
    opt = run(RULES[name].on(device, LARGE, **options, state_dtype=narrow), range(10))
    wide = run(RULES[name].on(device, LARGE, **options, state_dtype="fp32"), range(10))

    assert opt.state[parameters_of(opt)[0]][key].element_size() == (1 if narrow == "int8" else 2)
    assert state_bytes(opt) < state_bytes(wide)
    # A code has at least 3 bits of mantissa, and bf16 has 7.
    assert_same_course(opt, wide, 2**-4 if narrow == "int8" else 2**-7)


@pytest.mark.parametrize(
    ("shape", "cuts", "key"),
    [
        ((40, 130), {}, "exp_avg"),
        ((2, 40, 130), {"flatten": False}, "exp_avg_sq"),
        ((80, 130), {"split_sizes": [36, 44]}, "part1_exp_avg_sq"),
    ],
    ids=["matrix", "stack", "split"],
)
def test_galores_moments_change_format_on_loading(shape, cuts, key, device):
    rule = RULES["galore_adamw8bit"]
    wide = run(rule.on(device, [shape], **cuts, state_dtype="fp32"), range(4))
    narrow = rule.make(copy.deepcopy(parameters_of(wide)), **cuts)
    again = rule.make(copy.deepcopy(parameters_of(wide)), **cuts, state_dtype="fp32")

    narrow.load_state_dict(wide.state_dict())
    again.load_state_dict(narrow.state_dict())

    assert snapshot(narrow)[f"0.{key}"].dtype == torch.uint8
    assert snapshot(again).keys() == snapshot(wide).keys()
    assert 0 < error(snapshot(again)[f"0.{key}"], snapshot(wide)[f"0.{key}"]) < 2**-4
    assert_same_bits(narrow.plain_state_dict()["state"][0][key], snapshot(again)[f"0.{key}"])
    assert_same_course(run(narrow, range(4, 7)), run(wide, range(4, 7)), 2**-4)


@pytest.mark.parametrize(
    ("name", "key"), [("dion", "momentum"), ("shampoo", "adagrad"), ("soap", "exp_avg_sq")]
)
def test_narrow_moments_load_from_fp32_and_resume_exactly(name, key, device):
    rule, options = (
        RULES[name],
        {"flatten": False, **({"max_preconditioner_dim": 150} if name == "shampoo" else {})},
    )
    wide = run(rule.on(device, [(2, 14, 300)], **options), range(3))
    narrow, again = (
        rule.make(copy.deepcopy(parameters_of(wide)), **options, state_dtype="int8") for _ in range(2)
    )
    narrow.load_state_dict(wide.state_dict())

    assert snapshot(narrow)[f"0.{key}_scale"].shape == (2, 14, 2)
    assert 0 < error(narrow.plain_state_dict()["state"][0][key], snapshot(wide)[f"0.{key}"]) < 2**-4
    run(narrow, [3])
    parameters_of(again)[0].data.copy_(parameters_of(narrow)[0])
    again.load_state_dict(copy.deepcopy(narrow.state_dict()))
    assert_same_bits(snapshot(run(again, range(4, 7))), snapshot(run(narrow, range(4, 7))))


@pytest.mark.parametrize("narrow", ["bf16", "int8"])
def test_a_narrow_moment_follows_a_decay_far_below_its_spacing(narrow, device):
    options = {
        "grafting_config": None,
        "betas": (0.999, 1),
        "precondition_frequency": 99,
        "max_preconditioner_dim": 130,
    }
    opt = run(RULES["shampoo"].on(device, LARGE[:1], **options, state_dtype=narrow), [0])
    before = opt.plain_state_dict()["state"][0]["filtered_grad"]
    after = run(opt, range(20), torch.zeros_like).plain_state_dict()["state"][0]["filtered_grad"]

    # Rounding to nearest would leave it at 1.
    assert float(after.abs().sum() / before.abs().sum()) == pytest.approx(0.999**20, abs=0.003)
