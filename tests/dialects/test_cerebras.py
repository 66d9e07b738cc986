"""The Cerebras Model Zoo's configs. The rates here are its documented formulas, worked out."""

import math

import pytest
import torch
from samples import SAMPLES, groups_by_name, model_with, option_by_name, quietly, rates

import schuss

A = {"initial_learning_rate": 2.0}
FALL = A | {"end_learning_rate": 0.5, "total_iters": 4}
DECAY = A | {"total_iters": 4, "decay_rate": 0.5}
CYCLE = {"base_lr": 0.1, "max_lr": 1.0, "step_size_up": 4}
RISE = {"LinearLR": {"initial_learning_rate": 0, "end_learning_rate": 1, "total_iters": 2}}
BERT = {"name": "bert", "hidden_size": 8, "mup_base_hidden_size": 4}


def half_cosine(u):
    return (1 + math.cos(math.pi * u)) / 2


def triangle(x):
    return 1 - abs(x % 8 - 4) / 4


SCHEDULERS = [
    ("ConstantLR", {"learning_rate": 0.3}, lambda x: 0.3),
    (
        "PiecewiseConstantLR",
        {"learning_rates": [1, 3, 2], "milestones": [2, 5]},
        lambda x: [1, 3, 2][(x >= 2) + (x >= 5)],
    ),
    ("LinearLR", FALL | {"cycle": True}, lambda x: 2 - 1.5 * min(x, 4) / 4),
    ("PolynomialLR", FALL | {"power": 2}, lambda x: 0.5 + 1.5 * (1 - min(x, 4) / 4) ** 2),
    ("CosineDecayLR", FALL, lambda x: 0.5 + 1.5 * half_cosine(min(x, 4) / 4)),
    ("ExponentialLR", DECAY, lambda x: 2 * 0.5 ** (x / 4)),
    ("ExponentialLR", DECAY | {"staircase": True}, lambda x: 2 * 0.5 ** (x // 4)),
    ("InverseExponentialTimeDecayLR", DECAY | {"step_exponent": 2}, lambda x: 2 / (1 + 0.5 * x * x / 4)),
    (
        "InverseExponentialTimeDecayLR",
        DECAY | {"step_exponent": 2, "staircase": True},
        lambda x: 2 / (1 + 0.5 * (x * x // 4)),
    ),
    ("InverseSquareRootDecayLR", {"scale": 3, "warmup_steps": 4}, lambda x: 3 / max(x, 4) ** 0.5),
    ("StepLR", A | {"step_size": 3, "gamma": 0.1}, lambda x: 2 * 0.1 ** (x // 3)),
    ("MultiStepLR", A | {"milestones": [2, 5], "gamma": 0.1}, lambda x: 2 * 0.1 ** ((x >= 2) + (x >= 5))),
    ("MultiplicativeLR", A | {"coefficient": 0.9}, lambda x: 2 * 0.9**x),
    ("CosineAnnealingLR", A | {"T_max": 4, "eta_min": 1}, lambda x: 1 + half_cosine(x / 4)),
    ("CosineAnnealingWarmRestarts", A | {"T_0": 4}, lambda x: 2 * half_cosine(x % 4 / 4)),
    ("CyclicLR", CYCLE, lambda x: 0.1 + 0.9 * triangle(x)),
    ("CyclicLR", CYCLE | {"mode": "triangular2"}, lambda x: 0.1 + 0.9 * triangle(x) / 2 ** (x // 8)),
    ("CyclicLR", CYCLE | {"mode": "exp_range", "gamma": 0.9}, lambda x: 0.1 + 0.9 * triangle(x) * 0.9**x),
    (
        "OneCycleLR",
        A | {"max_lr": 4, "total_steps": 20, "pct_start": 0.25, "final_div_factor": 2},
        lambda x: 4 - 2 * half_cosine(x / 4) if x < 4 else 1 + 3 * half_cosine((x - 4) / 15),
    ),
    (
        "SequentialLR",
        {"schedulers": [RISE, {"LinearLR": FALL}], "milestones": [2]},
        lambda x: x / 2 if x < 2 else 2 - 1.5 * min(x - 2, 4) / 4,
    ),
    ("ChainedLR", {"schedulers": [RISE, {"ExponentialLR": DECAY}]}, lambda x: min(x / 2, 1) * 0.5 ** (x / 4)),
    ("ScalePerParamLR", {"scheduler": RISE}, lambda x: min(x / 2, 1)),
]


def v2(optimizer=None, name="AdamW", **init):
    return {"trainer": {"init": {"optimizer": {name: optimizer or {}}, **init}}}


@pytest.mark.parametrize(("name", "arguments", "formula"), SCHEDULERS, ids=[row[0] for row in SCHEDULERS])
def test_every_scheduler_follows_its_formula(name, arguments, formula):
    recipe = schuss.load_recipe(v2(schedulers=[{name: arguments}]))
    assert rates(recipe, range(20)) == pytest.approx([formula(x) for x in range(20)], rel=1e-12, abs=1e-15)


def test_both_layouts_and_the_old_spellings_give_one_recipe():
    new = v2(
        {"betas": [0.8, 0.9], "weight_decay": 0.1},
        schedulers=[{"SequentialLR": {"schedulers": [RISE, {"CosineDecayLR": FALL}]}}],
        precision={"max_gradient_value": 2, "fp16_type": "float16", "loss_scaling_factor": "dynamic"},
    )
    stages = [
        {"scheduler": "Linear", "initial_learning_rate": 0, "end_learning_rate": 1, "steps": 2},
        {"scheduler": "cosinedecay", "learning_rate": 2, "end_learning_rate": 0.5, "decay_steps": 4},
    ]
    optimizer = {"optimizer_type": "adamw", "beta1": 0.8, "beta2": 0.9, "learning_rate": stages}
    optimizer |= {"optim_params": {"weight_decay_rate": 0.1}, "max_gradient_value": 2}
    old = {
        "optimizer": optimizer | {"loss_scaling_factor": "dynamic"},
        "model": {"mixed_precision": True, "use_bfloat16": False},
    }
    with pytest.warns(UserWarning, match="old spelling"):
        recipe = schuss.load_recipe(old).to_dict()
    assert recipe == schuss.load_recipe(new).to_dict() == schuss.load_recipe({"trainer": [new]}).to_dict()
    assert (recipe["max_grad_value"], recipe["loss_scale"]) == (2, {"style": "torch", "window": 2000})


def test_bf16_needs_no_loss_scale():
    config = v2(precision={"fp16_type": "cbfloat16", "loss_scaling_factor": "dynamic"})
    assert "loss_scale" not in schuss.load_recipe(config).to_dict()


def test_adamw_adds_eps_before_the_bias_correction():
    layer = torch.nn.Linear(2, 2)
    weight = torch.nn.init.zeros_(layer.weight)
    opt = schuss.build(layer, v2({"lr": 1.0, "eps": 0.1}))
    weight.grad = torch.ones(2, 2)
    opt.step()
    assert weight[0, 0].item() == pytest.approx(-(0.001**0.5) / (0.001**0.5 + 0.1), rel=1e-5)


def test_tags_decay_and_mup_split_the_parameters():
    groups = groups_by_name(SAMPLES["cerebras"])
    at_six = {
        name: [group.value_at(key, 6) for key in ("lr", "weight_decay")] for name, group in groups.items()
    }
    rate = 2e-4 + 1.8e-3 * half_cosine(2 / 8)
    assert at_six["embedding.weight"] == pytest.approx([10 * rate, 0.1])
    assert at_six["blk.fc.weight"] == pytest.approx([rate, 0.25])
    assert at_six["head.weight"] == pytest.approx([rate, 0.1])
    for name in ("blk.ln.weight", "blk.ln.bias", "blk.fc.bias"):
        assert at_six[name] == pytest.approx([rate, 0])


def test_schedulers_go_by_tag_and_null_stands_for_no_tag():
    schedulers = [
        {"ConstantLR": {"learning_rate": rate, "param_group_tags": tags}}
        for rate, tags in ((1, "a"), (2, ["b", None]))
    ]
    tags = [{"params": ["fc.*", "absent"], "tag": "a"}, {"params": "head.weight", "tag": "b"}]
    rate = option_by_name(v2({"params": tags}, schedulers=schedulers), "lr")
    assert (rate["blk.fc.bias"], rate["head.weight"], rate["embedding.weight"]) == (1, 2, 2)


@pytest.mark.parametrize(("name", "key"), [("ConstantLR", "learning_rate"), ("ConstantWD", "val")])
def test_two_schedulers_may_not_drive_one_option_of_one_parameter(name, key):
    tags = [{"params": "blk.*", "tag": "a"}, {"params": "fc.weight", "tag": "b"}]
    schedulers = [{name: {key: 1, "param_group_tags": tag}} for tag in "ab"]
    with pytest.raises(ValueError, match=r"blk\.fc\.weight"):
        groups_by_name(v2({"params": tags}, schedulers=schedulers))


def test_base_widths_imply_mup_factors_and_stated_ones_replace_them():
    layers = torch.nn.ModuleList(torch.nn.ModuleDict({"linear": torch.nn.Linear(2, 2, False)}) for _ in "01")
    ffn = torch.nn.ModuleDict({"ffn": layers})
    decoder = torch.nn.ModuleDict({"attn_dense": torch.nn.Linear(2, 2, False), "ffn": ffn})
    network = torch.nn.ModuleDict({"decoder": decoder})
    model = {"hidden_size": 8, "mup_base_hidden_size": 4, "filter_size": 32, "mup_base_filter_size": 8}

    def factors(**stated):
        config = v2({"lr": 1, "adjust_learning_rate": stated}, model=model)
        return list(option_by_name(config, "lr", network).values())

    assert factors() == [0.5, 0.5, 0.25]
    assert sorted(factors(decoder_attention=1)) == [0.25, 0.5, 1]
    with pytest.raises(ValueError, match="two muP factors"):
        factors(decoder_kernel=0.1)


def mup_factors(names, model, **stated):
    network = model_with(names)
    factors = option_by_name(v2({"lr": 1, "adjust_learning_rate": stated}, model=model), "lr", network)
    return [factors[name] for name in names]


def test_bert_has_mup_groups_of_its_own():
    layer = "bert_encoder.transformer_encoder.layers.0"
    parts = ("self_attn.proj_q_dense_layer", "ffn.ffn.0.linear_layer", "ffn.ffn.1.linear_layer")
    names = [*(f"{layer}.{part}.weight" for part in parts), "pooler.weight", "embedding_layer.weight"]
    model = BERT | {"filter_size": 32, "mup_base_filter_size": 8}
    assert mup_factors(names, model) == [0.5, 0.5, 0.25, 0.5, 1]
    assert mup_factors(names, {}, pooler=3) == [1, 1, 1, 3, 1]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, [0.5, 0.5, 0.25, 0.125, 0.5, 0.5]),
        ({"mup_base_d_kv": 4}, [0.25, 0.0625, 0.25, 0.125, 0.5, 0.5]),
        ({"use_transformer_initialization": True}, [1] * 6),
    ],
)
def test_t5_has_mup_groups_of_its_own(more, expected):
    parts = ("self_attn.proj_k_dense_layer", "self_attn.proj_output_dense_layer", "ffn.ffn.0", "ffn.ffn.1")
    model = {"name": "t5", "d_model": 16, "mup_base_d_model": 4, "d_ff": 64, "mup_base_d_ff": 8} | more
    for side in ("encoder", "decoder"):
        names = [*(f"{side}.layers.0.{part}.weight" for part in parts), "embedding.weight", "lm_head.weight"]
        assert mup_factors(names, model) == expected


def test_a_models_lr_adjustment_groups_replace_those_of_its_family():
    groups = {"a": "a.*", "b": ["b.*", "c.*"], "d": {"param_filter_patterns": "d.*", "scale": 4}, "e": "e.*"}
    names = [f"{letter}.weight" for letter in "abcde"]
    assert mup_factors(names, {"lr_adjustment_groups": groups}, a=2, b=3) == [2, 3, 3, 4, 1]
    with pytest.raises(ValueError, match="embedding' is not a known key"):
        mup_factors(names, {"lr_adjustment_groups": groups}, embedding=2)


@pytest.mark.parametrize(
    ("name", "stated", "expected"),
    [
        ("Adadelta", {"rho": 0.5}, {"rho": 0.5, "eps": 1e-6}),
        ("Adagrad", {"lr_decay": 0.1}, {"lr_decay": 0.1, "eps": 1e-6}),
        ("Adamax", {"betas": [0.5, 0.9]}, {"betas": [0.5, 0.9], "eps": 1e-6}),
        ("ASGD", {"t0": 10}, {"t0": 10, "lambd": 1e-4}),
        ("RAdam", {"weight_decay": 0.1}, {"decoupled_weight_decay": False, "eps": 1e-6}),
        ("RMSprop", {"centered": True}, {"centered": True, "eps": 1e-8}),
        ("Rprop", {"etas": [0.1, 2]}, {"etas": [0.1, 2], "step_sizes": [1e-6, 50]}),
    ],
)
def test_the_optimizers_that_are_torchs_have_cerebras_defaults(name, stated, expected):
    recipe = schuss.load_recipe(v2(stated, name=name)).to_dict()

    assert {key: recipe[key] for key in ("rule", *expected)} == {"rule": name.lower(), **expected}


def test_nadam_is_torchs_with_a_warning():
    with pytest.warns(UserWarning, match="torch's NAdam"):
        assert schuss.load_recipe(v2(name="NAdam")).to_dict()["rule"] == "nadam"


def test_a_key_that_cerebras_ignores_is_a_warning():
    with pytest.warns(UserWarning, match="AdamW.disable_lr_steps_reset' has no effect"):
        schuss.load_recipe(v2({"disable_lr_steps_reset": True}))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (v2(name="Lamb"), "Cerebras' Lamb"),
        (v2(name="AdamWW"), "Did you mean 'AdamW'"),
        (v2({"weight_decya": 0.1}), "Did you mean 'weight_decay'"),
        (v2({"adjust_learning_rate": {"decoder_kernal": 2}}), "Did you mean 'decoder_kernel'"),
        (v2(model={"name": "gpt2", "mup_base_d_model": 4}), "mup_base_d_model"),
        (v2(model=BERT | {"lr_adjustment_groups": {"pooler": "*"}}), "lacks 'encoder_attention'"),
        (v2(precision={"max_gradient_norm": 1, "max_gradient_value": 1}), "exclude each other"),
        (v2(schedulers=[{"LambdaLR": A}]), "needs code"),
        (v2(schedulers=[RISE, RISE]), "as does another"),
        (v2(schedulers=[{"LinearLR": FALL | {"param_group_tags": "x"}}]), "unknown tag 'x'"),
        (v2(schedulers=[{"SequentialLR": {"schedulers": [RISE, RISE], "milestones": [3]}}]), "running sums"),
        ({"trainer": [v2(), v2()]}, "2 phases"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(config, cause):
    with pytest.raises(ValueError, match=cause):
        quietly(config)
