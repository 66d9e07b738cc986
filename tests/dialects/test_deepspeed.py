"""DeepSpeed's configs, against DeepSpeed's own schedulers."""

import json

import pytest
import torch
from samples import SAMPLES, option_by_name, quietly, rates, small_model

import schuss

CYCLE = {"cycle_min_lr": 1e-4, "cycle_max_lr": 1e-3, "cycle_first_step_size": 7, "cycle_momentum": False}
GROWING_MOMENTUM = {"cycle_momentum": None, "decay_mom_rate": 0.1, "decay_step_size": 5}
SCHEDULERS = [
    ("WarmupLR", {"warmup_num_steps": 5}),
    ("WarmupLR", {"warmup_num_steps": 1, "warmup_min_lr": 1e-4, "warmup_max_lr": 5e-3}),
    ("WarmupLR", {"warmup_num_steps": 5, "warmup_type": "linear"}),
    ("WarmupDecayLR", {"warmup_num_steps": 5, "total_num_steps": 20, "warmup_min_lr": 1e-4}),
    ("WarmupDecayLR", {"warmup_num_steps": 9, "total_num_steps": 9, "warmup_type": "linear"}),
    ("WarmupCosineLR", {"warmup_num_steps": 5, "total_num_steps": 20}),
    ("WarmupCosineLR", {"warmup_num_steps": 5, "total_num_steps": 4, "warmup_min_ratio": 0.2}),
    ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_step_rate": 2.0}),
    ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_staircase": True}),
    ("WarmupDecayLR", {"warmup_num_steps": 5, "total_num_steps": 20, "warmup_max_lr": None}),
    ("OneCycle", CYCLE | {"cycle_second_step_size": None, "cycle_second_stair_count": None}),
    ("OneCycle", CYCLE | {"cycle_second_step_size": 9, "decay_lr_rate": 0.5, "decay_step_size": 3}),
    ("OneCycle", CYCLE | {"cycle_second_step_size": 9, "cycle_first_stair_count": 3}),
]


def config_with(kind="Adam", params=None, **others):
    return {"optimizer": {"type": kind, "params": params or {}}, "gradient_clipping": 1.0, **others}


@pytest.mark.parametrize(("name", "params"), SCHEDULERS)
def test_rates_are_deepspeeds(name, params):
    lr_schedules = pytest.importorskip("deepspeed.runtime.lr_schedules")
    optimizer = torch.optim.Adam(small_model().parameters(), lr=2e-3)
    theirs = getattr(lr_schedules, name)(optimizer, **params)
    expected = []
    for _ in range(30):
        expected.append(optimizer.param_groups[0]["lr"])
        theirs.step()
    recipe = schuss.load_recipe(config_with(params={"lr": 2e-3}, scheduler={"type": name, "params": params}))
    assert rates(recipe, range(30)) == pytest.approx(expected, rel=1e-12, abs=1e-18)


def test_the_loss_scale_has_deepspeeds_defaults():
    get_float16_config = pytest.importorskip("deepspeed.runtime.precision_config").get_float16_config
    config = config_with(fp16={"enabled": True, "loss_scale_window": 500})
    theirs = get_float16_config(config)
    scale = schuss.load_recipe(config).to_dict()["loss_scale"]
    assert [scale[key] for key in ("style", "initial", "window", "hysteresis", "min")] == [
        *("deepspeed", theirs.initial_dynamic_scale(), 500, theirs.hysteresis, theirs.min_loss_scale)
    ]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (config_with("adam"), {"rule": "adamw", "weight_decay": 0, "eps": 1e-8}),
        (config_with("Adam", {"adam_w_mode": False}), {"rule": "adam"}),
        (
            config_with("AdamW", {"adam_w_mode": False, "torch_adam": True}),
            {"rule": "adamw", "weight_decay": 0.01},
        ),
        (config_with("Adam", {"bias_correction": False}), {"bias_correction": False}),
        (config_with("Lion"), {"rule": "lion", "lr": 1e-3, "betas": [0.9, 0.999]}),
        (
            config_with("Lamb", {"max_coeff": 0.3}),
            {"rule": "ds.fusedlamb", "min_coeff": 0.01, "max_coeff": 0.3},
        ),
        (config_with("SGD", {"momentum": 0.9, "nesterov": True}), {"rule": "sgd", "nesterov": True}),
        (
            config_with(torch_autocast={"enabled": True, "dtype": "float16"}),
            {"loss_scale": {"style": "torch"}},
        ),
        (config_with(torch_autocast={"enabled": True, "dtype": "bfloat16"}), {"loss_scale": None}),
        (config_with(gradient_clipping=None), {"max_grad_norm": None}),
        (config_with(gradient_clipping=0), {"max_grad_norm": None}),
        (config_with(fp16={"enabled": True, "loss_scale": 128}), {"loss_scale": 128}),
        (config_with(fp16={"enabled": False, "loss_scale": 128}), {"loss_scale": None}),
        (config_with(bf16={"enabled": True, "bf16_optimizer_states": True}), {"state_dtype": "bf16"}),
        (
            config_with(zero_optimization={"stage": 2, "offload_optimizer": {"device": "cpu"}}),
            {"shard": True, "offload": True},
        ),
    ],
)
def test_options_mean_what_they_do_in_deepspeed(config, expected):
    recipe = schuss.load_recipe(config).to_dict()
    assert {key: recipe.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("Adadelta", {"rho": 0.5}),
        ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1}),
        ("Adamax", {"betas": [0.5, 0.9]}),
        ("ASGD", {"lambd": 0.5}),
        ("NAdam", {"weight_decay": 0.5, "decoupled_weight_decay": True}),
        ("RAdam", {"lr": 0.1}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
        ("Rprop", {"etas": [0.1, 2]}),
    ],
)
def test_a_class_of_torch_gets_the_params_as_in_deepspeed(name, params):
    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 1, 9)) for _ in range(2))
    built = schuss.build([("weight", ours)], config_with(name, params, gradient_clipping=0))
    for opt, p in ((built, ours), (getattr(torch.optim, name)([theirs], **params), theirs)):
        for step in range(3):
            p.grad = torch.arange(step, step + 9.0).sin()
            opt.step()

    torch.testing.assert_close(ours, theirs)


def test_everything_decays():
    assert set(option_by_name(SAMPLES["deepspeed"], "weight_decay").values()) == {0.1}


def test_absent_clipping_is_one_with_a_warning():
    with pytest.warns(UserWarning, match="gradient_clipping"):
        assert schuss.load_recipe({"optimizer": {"type": "Adam"}}).to_dict()["max_grad_norm"] == 1


def test_auto_is_filled_from_keywords_and_never_guessed():
    params = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    config = config_with(
        params=dict.fromkeys(["lr", "betas", "weight_decay"], "auto"),
        scheduler={"type": "WarmupDecayLR", "params": params},
        gradient_clipping="auto",
        train_batch_size="auto",
    )
    with pytest.raises(
        ValueError, match="keywords betas, weight_decay, warmup_steps, total_steps, max_grad_norm"
    ):
        schuss.load_recipe(config, lr=2e-3)
    keywords = {"lr": 2e-3, "betas": (0.9, 0.95), "weight_decay": 0.1, "max_grad_norm": 0.5}
    filled = schuss.load_recipe(config, warmup_steps=4, total_steps=12, **keywords)
    assert filled.to_dict() == schuss.load_recipe(SAMPLES["deepspeed"]).to_dict()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_auto_precision_follows_the_parameters(dtype):
    config = config_with(fp16={"enabled": "auto"}, bf16={"enabled": "auto"})
    (group,) = schuss.plan(small_model().to(dtype), config).groups
    assert bool(group.options.get("loss_scale")) == (dtype == torch.float16)


def test_a_config_without_an_optimizer_takes_the_programs():
    config = json.loads(SAMPLES["deepspeed"].read_text())
    del config["optimizer"]
    with pytest.raises(ValueError, match=r"'optimizer' is missing.*rule"):
        schuss.load_recipe(config)
    recipe = schuss.load_recipe(config, rule="sgd", momentum=0.9)
    assert (recipe.to_dict()["momentum"], recipe.lr_at(5)) == (0.9, 2e-3)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (config_with("OneBitAdam"), "OneBitAdam"),
        (config_with("LBFGS"), "LBFGS"),
        (config_with(amp={"enabled": True}), "'amp'"),
        (config_with(zero_optimization={"stage": 2, "zenflow": {}}), "zenflow"),
        (config_with(params={"max_grad_norm": 1}), "max_grad_norm.*gradient_clipping"),
        (config_with(params={"beta": [0.9, 0.9]}), "Did you mean 'betas'"),
        (config_with(scheduler={"type": "StepLR"}), "StepLR.*attach it"),
        (
            config_with(scheduler={"type": "OneCycle", "params": CYCLE | GROWING_MOMENTUM}),
            "decay_mom_rate",
        ),
        (config_with(fp16={"enable": True}), "Did you mean 'enabled'"),
        ({"optimizer": {"type": "Adam"}, "gradient_cliping": 5}, "Did you mean 'gradient_clipping'"),
        (config_with(gradient_clipping="CLIP"), "gradient_clipping.*CLIP"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(config, cause):
    with pytest.raises(ValueError, match=cause):
        quietly(config)
