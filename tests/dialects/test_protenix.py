"""Protenix's configs. It is no package to train with, so the rates here are its formulas, worked out."""

import pytest
from samples import SAMPLES, groups_by_name, option_by_name, rates, small_model

import schuss


@pytest.mark.parametrize(("warmup", "period"), [(4, 6), (7, 3), (0, 5)])
def test_af3_warms_up_and_then_falls_in_stairs_counted_from_the_start(warmup, period):
    config = {"lr": 9, "af3_lr_scheduler": {"lr": 2, "warmup_steps": warmup, "decay_every_n_steps": period}}
    expected = [2 * n / warmup if 0 < warmup >= n else 2 * 0.95 ** (n // period) for n in range(20)]
    assert rates(schuss.load_recipe(config), range(20)) == pytest.approx(expected)


def test_the_cosine_starts_above_zero():
    recipe = schuss.load_recipe("--lr 1 --lr_scheduler cosine_annealing --warmup_steps 4 --max_steps 12")
    assert rates(recipe, [0, 3, 4, 8, 12, 20]) == pytest.approx([0.2, 0.8, 1, 0.55, 0.1, 0.1])


def test_by_default_the_decay_is_coupled_and_reaches_everything():
    assert set(option_by_name("--max_steps 9", "rule").values()) == {"adam"}
    assert set(option_by_name("--max_steps 9", "weight_decay").values()) == {1e-8}
    assert schuss.load_recipe("--max_steps 9 --grad_clip_norm 0").to_dict()["max_grad_norm"] is None


def test_flags_and_the_saved_config_give_one_recipe():
    flags = """--adam.use_adamw true --adam.weight_decay 0.1 --lr 0.002 --warmup_steps 4
        --decay_every_n_steps 6 --finetune_params_with_substring head,
        --finetune.lr 0.001 --finetune.warmup_steps 1 --finetune.max_steps 9"""
    assert schuss.load_recipe(flags).to_dict() == schuss.load_recipe(SAMPLES["protenix"]).to_dict()


def test_fine_tuned_parameters_have_their_own_schedule_and_the_usual_decay():
    groups = groups_by_name(SAMPLES["protenix"])
    assert groups["head.weight"].value_at("lr", 5) == pytest.approx(5.5e-4)
    assert groups["blk.fc.weight"].value_at("lr", 5) == 2e-3
    undecayed = {name for name, group in groups.items() if group.options["weight_decay"] == 0}
    assert undecayed == {"blk.ln.weight", "blk.ln.bias", "blk.fc.bias"}


def test_at_a_base_rate_of_zero_only_the_fine_tuned_parameters_train():
    plan = schuss.plan(small_model(), "--max_steps 9 --lr 0 --finetune_params_with_substring fc,head")
    assert set(plan.left_out) == {"embedding.weight", "blk.ln.weight", "blk.ln.bias"}


def test_a_substring_is_no_glob_and_must_occur():
    with pytest.raises(ValueError, match=r"h\[\?\]ad"):
        groups_by_name("--max_steps 9 --finetune_params_with_substring h?ad")


def test_a_models_name_brings_its_fine_tuned_parameters_unless_others_are_stated():
    flags = "--max_steps 9 --finetune.lr 0.002 --model_name protenix_base_constraint_v0.5.0"
    (entry,) = schuss.load_recipe(flags).to_dict()["groups"]
    assert (entry["lr"], len(entry["match"])) == (0.002, 4)
    assert "*constraint_embedder.pocket_z_embedder*" in entry["match"]
    assert option_by_name(f"{flags} --finetune_params_with_substring head", "lr")["head.weight"] == 0.002
    assert "groups" not in schuss.load_recipe("--max_steps 9 --model_name protenix-v2").to_dict()
    with pytest.warns(UserWarning, match="settings are not known"):
        schuss.load_recipe("--max_steps 9 --model_name mine")


def test_a_constant_schedule_leaves_adamw_its_own_rate():
    flags = "--max_steps 9 --lr 0.5 --lr_scheduler constant --adam.lr 0.25"
    assert schuss.load_recipe(f"{flags} --adam.use_adamw true").lr_at(3) == 0.25
    with pytest.warns(UserWarning, match="adam.lr' has no effect"):
        assert schuss.load_recipe(flags).lr_at(3) == 0.5
