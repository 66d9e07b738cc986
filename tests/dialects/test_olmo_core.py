"""OLMo-core's configs, against OLMo-core itself."""

import copy

import pytest
from samples import SAMPLES, groups_by_name, option_by_name, quietly, rates, small_model

import schuss
from upstream import import_upstream

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|ignores 't_max')")

STAGES = [
    {"duration": 4, "start_lr": 1e-4, "end_lr_fraction": 1.0},
    {"duration": 6, "shape": "cosine", "end_lr": 5e-4},
    {"duration": 5, "start_lr_fraction": 0.5, "end_lr_fraction": 0.1},
]
CHILDREN = [
    {"type": "linear_with_warmup", "warmup": 2, "alpha_f": 0.5},
    {"type": "constant_with_warmup", "warmup_fraction": 0.5, "warmup_min_lr": 1e-4},
    {"type": "wsd", "warmup": 1, "decay_fraction": 0.5, "decay_min_lr": 1e-4},
]
OVERRIDE = {"start": 7, "duration": 5, "shape": "cosine", "end_lr": 1e-4}
SCHEDULERS = [
    {"type": "constant"},
    {"type": "constant_with_warmup", "warmup_fraction": 0.125, "warmup_min_lr": 1e-4},
    {"type": "cos_with_warmup", "warmup_steps": 4},
    {"type": "cos_with_warmup", "warmup": 0, "t_max": 12, "alpha_f": 0.0},
    {"type": "linear_with_warmup", "warmup_fraction": 0.2, "t_max": 15},
    {"type": "half_cos_with_warmup", "warmup": 4, "warmup_min_lr": 1e-4},
    {"type": "inv_sqrt_with_warmup", "warmup": 4, "alpha_f": 0.3},
    {"type": "wsd", "warmup": 4},
    {"type": "wsd", "warmup": 12, "decay": 12, "decay_fraction": None, "decay_min_lr": 1e-4},
    {"type": "power_lr", "warmup": 4, "decay_fraction": 0.25, "decay_min_lr": 1e-4},
    {"type": "power_lr", "warmup": 12, "decay_fraction": 0.5, "b": -0.3},
    {"type": "cos_with_warmup_and_linear_decay", "warmup": 4, "t_max": 40, "decay_fraction": 0.25},
    {"type": "cos_with_warmup_and_linear_decay", "warmup": 12, "decay_fraction": 0.5},
    {"type": "wsds", "period_lengths": [8, 4, 6], "warmup": 3, "decay": 2, "decay_min_lr": 1e-4},
    {"type": "wsds", "period_lengths": [8, 8], "period_lr_multipliers": [1.0, 0.5]}
    | {"warmup_fraction": 0.5, "decay_fraction": 0.5},
    {"type": "exponential", "lr_min": 1e-6},
    {"type": "composable", "stages": STAGES},
    {"type": "composable", "stages": STAGES, "override_decay": OVERRIDE},
    {"type": "sequential", "schedulers": CHILDREN, "schedulers_max": [6, 4]},
    {"type": "sequential", "schedulers": CHILDREN, "schedulers_max": [6, 30, 1]},
    {"type": "sequential", "schedulers": CHILDREN, "schedulers_max": [6, 4], "override_decay": OVERRIDE},
]


@pytest.fixture(scope="module")
def core():
    return import_upstream("olmo_core.optim")


def experiment(optim, scheduler=None, duration=None):
    return {
        "train_module": {"optim": optim, "scheduler": scheduler},
        "trainer": {"max_duration": duration or {"value": 20, "unit": "steps"}},
        "data_loader": {"global_batch_size": 2},
    }


@pytest.mark.parametrize("units", ["steps", "tokens"])
@pytest.mark.parametrize("scheduler", SCHEDULERS, ids=lambda scheduler: scheduler["type"])
def test_each_groups_rates_are_olmo_cores(core, scheduler, units):
    theirs = core.Scheduler.from_dict(copy.deepcopy(scheduler) | {"units": units})
    optim = {"type": "adamw", "lr": 2e-3, "group_overrides": [{"params": ["head.*"], "opts": {"lr": 5e-3}}]}
    size = 2 if units == "tokens" else 1
    for written in (scheduler | {"units": units}, theirs.as_config_dict()):
        groups = groups_by_name(quietly(experiment(optim, written, {"value": 20, "unit": units})))
        for name, lr in (("head.weight", 5e-3), ("blk.fc.weight", 2e-3)):
            expected = [theirs.get_lr(lr, position, 20) for position in range(size, 21, size)]
            ours = [groups[name].value_at("lr", n) for n in range(20 // size)]
            assert ours == pytest.approx(expected, rel=1e-12, abs=1e-18)


@pytest.mark.parametrize("kind", ["adamw", "adam", "lion", "skip_step_adamw", "skip_step_lion"])
def test_each_parameters_options_are_olmo_cores(core, kind):
    overrides = [
        {"params": ["*.bias", "*.ln.weight"], "opts": {"weight_decay": 0.5}},
        {"params": ["embedding.*"], "opts": {"lr": 0.01, "betas": [0.5, 0.6]}},
    ]
    written = {"type": kind, "group_overrides": overrides}
    theirs, model = core.OptimConfig.from_dict(copy.deepcopy(written)), small_model()
    optimizer = theirs.build(model)
    names = {parameter: name for name, parameter in model.named_parameters()}
    for config in (written, theirs.as_config_dict()):
        groups = groups_by_name(config)
        for group in optimizer.param_groups:
            for options in (groups[names[parameter]].options for parameter in group["params"]):
                assert options["rule"] == kind.removeprefix("skip_step_")
                assert list(options["betas"]) == list(group["betas"])
                assert [
                    options.get(key) for key in ("lr", "eps", "weight_decay", "skip_sigma", "skip_window")
                ] == [
                    *(group.get(key) for key in ("lr", "eps", "weight_decay")),
                    *(getattr(optimizer, key, None) for key in ("sigma_factor", "rolling_interval_length")),
                ]


def test_the_layout_with_callbacks_is_read_too():
    callbacks = {
        "mine": {"_CLASS_": "SchedulerCallback", "scheduler": {"_CLASS_": "CosWithWarmup", "warmup": 2}},
        "clipper": {"_CLASS_": "olmo_core.train.callbacks.GradClipperCallback", "max_grad_norm": 3},
        "other": {"_CLASS_": "ProfilerCallback", "scheduler": "often"},
    }
    trainer = {"callbacks": callbacks, "max_duration": {"value": 11, "unit": "tokens"}}
    config = {
        "optim": {"_CLASS_": "AdamWConfig"},
        "trainer": trainer,
        "data_loader": {"global_batch_size": 2},
    }
    recipe = schuss.load_recipe(config)
    assert recipe.to_dict()["max_grad_norm"] == 3
    assert rates(recipe, [0, 1, 3, 5]) == pytest.approx([5e-4, 1e-3, 5.5e-4, 1e-4])


def test_a_tail_holds_past_the_horizon_and_needs_no_null_fraction():
    recipe = schuss.load_recipe(experiment({"type": "adam"}, {"type": "wsd", "warmup": 2, "decay": 10}))
    assert rates(recipe, [9, 14, 19, 30]) == pytest.approx([1e-3, 5e-4, 0, 0])


def test_initial_lr_is_our_lr():
    override = {"params": ["head.*"], "opts": {"initial_lr": 0.5}}
    config = {"type": "adamw", "fixed_fields": ["initial_lr", "betas"], "group_overrides": [override]}
    assert list(schuss.load_recipe(config).to_dict()["fixed_fields"]) == ["lr", "betas"]
    assert option_by_name(config, "lr")["head.weight"] == 0.5


def test_overrides_must_match_and_must_not_overlap():
    def overriding(*patterns):
        return {"type": "adamw", "group_overrides": [{"params": [p], "opts": {"lr": 1}} for p in patterns]}

    with pytest.raises(ValueError, match=r"blk\.fc\.bias"):
        groups_by_name(overriding("blk.fc.*", "*.bias"))
    with pytest.raises(ValueError, match=r"embeddings\.weight(?s:.*)embedding\.weight"):
        groups_by_name(overriding("embeddings.weight"))


@pytest.mark.parametrize("kind", ["muon", "nor_muon"])
def test_cautious_decay_reaches_the_matrices_and_the_adamw_beside_them(kind):
    assert set(option_by_name({"type": kind, "cautious_wd": True}, "cautious_wd").values()) == {True}


def test_an_absolute_floor_stays_when_lr_is_overridden():
    assert schuss.load_recipe(SAMPLES["olmo-core"], lr=0.5).lr_at(11) == pytest.approx(1e-4)


@pytest.mark.parametrize(
    ("optim", "scheduler", "cause"),
    [
        (
            {"_CLASS_": "my.branch.FusedOptimizerConfig"},
            None,
            "unknown class 'FusedOptimizerConfig'.*AdamWConfig",
        ),
        ({"type": "dion", "nesterov": True}, None, "nesterov"),
        ({"type": "muon", "group_overrides": [{"params": ["*"], "opts": {"mu": 0}}]}, None, r"opts\.mu"),
        ({"type": "adam", "weight_decay": 0.1}, None, "weight_decay"),
        ({"type": "skip_step_adamw", "step_increment_bugfix": False}, None, "step_increment_bugfix"),
        ({"type": "adam"}, {"type": "constant", "lr_field": "eps"}, "lr_field"),
        ({"type": "adam"}, {"type": "wsd", "warmup": 1, "warmup_fraction": 0.1}, "exclude each other"),
        ({"type": "adam"}, {"type": "power_lr", "warmup": 0}, "Give a warm-up"),
        ({"type": "adam"}, {"type": "wsd", "warmpu": 1}, "warmpu"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(optim, scheduler, cause):
    with pytest.raises(ValueError, match=cause):
        schuss.load_recipe(experiment(optim, scheduler))


def test_an_override_gives_torchs_adam_the_options_that_it_reads_from_a_group():
    config = {"type": "adamw", "group_overrides": [{"params": ["head.*"], "opts": {"amsgrad": True}}]}
    assert schuss.load_recipe(config).to_dict()["groups"][0]["amsgrad"] is True
    with pytest.warns(UserWarning, match="amsgrad' has no effect"):
        schuss.load_recipe(config | {"type": "skip_step_adamw"})
