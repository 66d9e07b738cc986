"""OLMo's configs, against OLMo itself."""

import copy
import itertools
import warnings

import pytest
import torch
import yaml
from samples import SAMPLES, groups_by_name, option_by_name, quietly, rates, small_model

import schuss
from upstream import import_upstream

pytestmark = pytest.mark.filterwarnings("ignore:register_new_resolver", "ignore:.*Not known")

SCHEDULES = (
    *("cosine_with_warmup", "linear_with_warmup", "inverse_sqrt_with_warmup", "max_scheduler"),
    *("constant", "constant_with_warmup", "cosine_linear_envelope"),
)


@pytest.fixture(scope="module")
def olmo():
    import_upstream("olmo.optim")
    return import_upstream("olmo")


def their_config(olmo, config):
    return olmo.TrainConfig.new(**copy.deepcopy(config))


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(
    "scheduler",
    [
        {"t_warmup": 4},
        {"t_warmup": 3.9, "t_max": 9, "alpha_f": 0.3, "warmup_min_lr": 1e-4},
        {"t_warmup": 20},
        {"t_warmup": 100, "units": "tokens", "warmup_min_lr": 0.0},
    ],
)
def test_rates_are_olmos(olmo, name, scheduler):
    config = {
        "optimizer": {"learning_rate": 2e-3},
        "scheduler": {"name": name, **scheduler},
        "max_duration": 12,
        "global_train_batch_size": 4,
        "model": {"max_sequence_length": 8},
    }
    theirs = olmo.optim.build_scheduler(their_config(olmo, config))
    size = 32 if "units" in scheduler else 1
    expected = [theirs.get_lr(2e-3, step * size, 12 * size) for step in range(1, 26)]
    assert rates(schuss.load_recipe(config), range(25)) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("norms", "embeddings"), list(itertools.product([False, True], repeat=2)))
def test_each_parameter_of_an_olmo_model_decays_as_in_olmo(olmo, norms, embeddings):
    config = {
        "model": {"d_model": 8, "n_heads": 2, "n_layers": 1, "vocab_size": 128, "embedding_size": 128}
        | {
            "weight_tying": False,
            "layer_norm_type": "rms",
            "attention_layer_norm": True,
            "init_device": "cpu",
        },
        "optimizer": {"name": "adamw", "decay_norm_and_bias": norms, "decay_embeddings": embeddings},
    }
    theirs = their_config(olmo, config)
    model = olmo.OLMo(theirs.model)
    groups = olmo.optim.build_optimizer(theirs, model).param_groups
    for key in ("lr", "weight_decay", "eps"):
        expected = {name: group[key] for group in groups for name in group["param_names"]}
        assert option_by_name(config, key, model) == expected


@pytest.mark.parametrize("name", ["adamw", "lionw"])
@pytest.mark.parametrize("clipping", [{"max_grad_norm": 0.3}, {"max_grad_norm_ratio": 0.9}])
def test_training_follows_olmos_optimizer_clipping_scheduler_and_metrics(olmo, name, clipping):
    config = {
        "optimizer": {"name": name, "learning_rate": 1e-2, "weight_decay": 0.1, "metrics_log_interval": 1},
        "scheduler": {"t_warmup": 4, "grad_clip_warmup_steps": 5, "grad_clip_warmup_factor": 3.0},
        "max_duration": 16,
        **clipping,
    }
    theirs, their_model, our_model = their_config(olmo, config), small_model(), small_model()
    their_opt, scheduler = olmo.optim.build_optimizer(theirs, their_model), olmo.optim.build_scheduler(theirs)
    opt = schuss.build(our_model, config)
    clipping_rates = set()

    for step in range(1, 21):
        tokens = torch.randint(11, (2, 24), generator=torch.Generator().manual_seed(step))
        for model in (their_model, our_model):
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(tokens[0]), tokens[1]).backward()
        for group in their_opt.param_groups:
            group["lr"] = scheduler.get_lr(1e-2, step, 16)
            for key, threshold in clipping.items():
                group[key] = scheduler.get_max_grad_norm(threshold, step, 16)
        expected = their_opt.clip_grads_and_collect_metrics(step, device=torch.device("cpu"))
        expected = {key: float(value) for key, value in expected.items()} | {"lr": group["lr"]}
        their_opt.step()
        opt.step()

        # Both sides round in fp32, in different orders. A mean near 0 is good to the rounding of its terms.
        torch.testing.assert_close(our_model.state_dict(), their_model.state_dict(), rtol=1e-5, atol=1e-6)
        if step == 1:  # OLMo reports the moments that it has not made yet as inf and NaN.
            expected = {key: value for key, value in expected.items() if not key.startswith("exp_avg")}
        metrics = opt.metrics()
        assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-7)
        clipping_rates.add(metrics["clipping_rate"])
    assert min(clipping_rates) == 0 < max(clipping_rates)


def test_the_whole_config_that_olmo_saves_reads_like_the_short_one(olmo, tmp_path):
    config = {"optimizer": {"name": "adamw"}, "scheduler": {"units": "tokens"}, "max_grad_norm": 1.0}
    their_config(olmo, config).save(tmp_path / "config.yaml")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Not known")
        saved = schuss.load_recipe(tmp_path / "config.yaml")
    assert saved == schuss.load_recipe(config)


def test_a_fresh_optimizer_warms_up_again_as_in_olmo(olmo):
    config = {"optimizer": {"name": "adamw"}, "scheduler": {"t_warmup": 4}, "max_duration": 20}
    theirs = olmo.optim.BoltOnWarmupScheduler.wrap(
        olmo.optim.build_scheduler(their_config(olmo, config)), 7, 11
    )
    config["reset_optimizer_state"] = True
    expected = [theirs.get_lr(1e-4, step, 20) for step in range(8, 24)]
    assert rates(schuss.load_recipe(config, resume_step=7), range(16)) == pytest.approx(expected, rel=1e-12)
    with pytest.raises(ValueError, match=r"reset_optimizer_state.*resume_step"):
        schuss.load_recipe(config)


def test_a_second_stage_with_a_fresh_optimizer_warms_up_from_zero_as_in_olmo(olmo):
    config = {"optimizer": {"name": "adamw"}, "scheduler": {"t_warmup": 4}, "max_duration": 20}
    theirs = olmo.optim.BoltOnWarmupScheduler.wrap(
        olmo.optim.build_scheduler(their_config(olmo, config)), 0, 4
    )
    with pytest.warns(UserWarning, match="do not load the optimizer's state"):
        recipe = schuss.load_recipe(config | {"reset_optimizer_state": True, "restore_dataloader": False})
    assert rates(recipe, range(8)) == pytest.approx([theirs.get_lr(1e-4, n, 20) for n in range(1, 9)])


def test_a_resumed_run_keeps_its_position_and_takes_the_rest_from_the_config():
    config, model = yaml.safe_load(SAMPLES["olmo"].read_text()), small_model()
    opt = schuss.build(model, config)
    model(torch.arange(4)).sum().backward()
    for _ in range(6):
        opt.step()
    config |= {"peak": 1e-3, "max_duration": 40, "max_grad_norm": 2.0}
    resumed = schuss.build(model, config)
    resumed.load_state_dict(opt.state_dict())
    resumed.step()
    assert resumed.metrics()["lr"] == pytest.approx(schuss.load_recipe(config).lr_at(6))
    assert {group["max_grad_norm"] for group in resumed.param_groups} == {2.0}


def test_the_clip_warm_up_includes_its_last_step():
    group = groups_by_name(SAMPLES["olmo"])["head.weight"]
    assert [group.value_at("max_grad_norm", n) for n in range(5)] == [1, 1, 1, 0.5, 0.5]


@pytest.mark.parametrize(
    ("duration", "steps"), [("1_000", 1000), ("1e3", 1000), (1e3, 1000), ("6.4001e4T", 1001)]
)
def test_a_duration_is_steps_or_tokens(duration, steps):
    config = yaml.safe_load(SAMPLES["olmo"].read_text()) | {"max_duration": duration}
    assert schuss.load_recipe(config).to_dict()["schedule"]["total_steps"] == steps


def test_a_run_in_epochs_needs_total_steps_only_if_its_schedule_does():
    config = {"optimizer": {"name": "adamw"}, "max_duration": "2ep"}
    with pytest.raises(ValueError, match=r"epochs.*total_steps"):
        schuss.load_recipe(config)
    assert schuss.load_recipe(config, total_steps=500).lr_at(499) == pytest.approx(1e-5)
    assert schuss.load_recipe(config | {"scheduler": {"name": "constant"}}).lr_at(499) == 1e-4


def test_old_spellings_are_translated_with_a_warning():
    optimizer = {"name": "decoupled_lionw", "no_decay_norm_and_bias": False, "decay_embeddings": False}
    with pytest.warns(UserWarning, match="decoupled_lionw|no_decay_norm_and_bias") as warned:
        recipe = schuss.load_recipe({"optimizer": optimizer})
    assert len(warned) == 2
    assert set(option_by_name(recipe, "rule").values()) == {"lion"}
    assert set(option_by_name(recipe, "weight_decay").values()) == {0.01}


def test_the_norms_of_updates_are_among_the_metrics_under_another_name():
    model, optimizer = (
        small_model(),
        {"name": "adamw", "record_update_metrics": True, "metrics_log_interval": 1},
    )
    with pytest.warns(UserWarning, match="update/NAME.norm"):
        opt = schuss.build(model, {"optimizer": optimizer})
    model(torch.arange(4)).sum().backward()
    opt.step()
    assert opt.metrics()["update/head.weight.norm"] > 0


def test_what_schuss_lacks_is_refused_by_name():
    key = "selective_updates"
    assert quietly({"optimizer": {"name": "adamw", key: False}}).to_dict()["rule"] == "adamw"
    with pytest.raises(ValueError, match=key):
        schuss.load_recipe({"optimizer": {"name": "adamw", key: True}})


def with_rate(text, **others):
    return {"optimizer": {"learning_rate": text, "weight_decay": 0.25}, **others}


@pytest.mark.parametrize(
    "text",
    ["${.weight_decay}", "${a.b[1]}", "${a.${key}.1}", "${oc.env:RATE}", "${oc.env:UNSET,${c}}", "0.${d}"],
)
def test_interpolation_follows_omegaconf(text, monkeypatch):
    monkeypatch.setenv("RATE", "0.25")
    config = with_rate(text, a={"b": [1, "${c}"]}, key="b", c=0.25, d=25, broken="${")
    assert schuss.load_recipe(config).to_dict()["lr"] == 0.25


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("${loop}", "refers to itself"),
        ("${absent}", "no key 'absent'"),
        ("${oc.env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE is not set"),
        ("${path.glob:/*}", "path.glob' is never run"),
        ("${a50}", "32 look-ups"),
        ("${", ""),
    ],
)
def test_interpolation_that_fails_names_the_key(text, cause):
    doubling = {f"a{i}": f"${{a{i - 1}}}${{a{i - 1}}}" for i in range(1, 51)}
    with pytest.raises(ValueError, match=f"optimizer.learning_rate' cannot be resolved.*{cause}"):
        schuss.load_recipe(with_rate(text, loop="${loop}", a0="1", **doubling))


def test_the_keyword_gives_a_constant_schedule_a_warm_up():
    config = {"optimizer": {"learning_rate": 1}, "scheduler": {"name": "constant", "warmup_min_lr": 0}}
    assert [schuss.load_recipe(config, warmup_steps=4).lr_at(n) for n in (0, 1, 3, 9)] == [0.25, 0.5, 1, 1]
