"""Megatron-DeepSpeed's flags. It is no package, so the rates here are known answers."""

import json
import math

import pytest
from samples import SAMPLES, groups_by_name, option_by_name, quietly, rates

import schuss

BASE = "--optimizer adamw --lr 1 --min-lr 0.1 --global-batch-size 8 --seq-length 4"
LENGTHS = {
    "iterations": "--train-iters 12 --lr-warmup-iters 4",
    "samples": "--train-samples 960 --lr-decay-samples 96 --lr-warmup-samples 32",
    "tokens": "--train-samples 960 --lr-decay-tokens 384 --lr-warmup-tokens 128 --train-tokens 384",
    "both": "--train-iters 99 --lr-decay-tokens 384 --lr-warmup-iters 4",
    "fraction": f"--train-iters 12 --lr-warmup-fraction {1 / 3}",
}
INFINITE = f"--constant-lr 0.5 --lr-cooldown-fraction {4 / 12} --lr-constant-fraction {2 / 12}"
POSITIONS = [0, 1, 4, 6, 8, 11, 12, 14]
RATES = {
    "linear": [0, 0.25, 1, 0.775, 0.55, 0.2125, 0.1, 0.1],
    "cosine": [0, 0.25, 1, 0.868198, 0.55, 0.134254, 0.1, 0.1],
    "constant": [0, 0.25, 1, 1, 1, 1, 1, 1],
    "inverse-square-root": [0, 0.25, 1, 0.816497, 0.707107, 0.603023, 0.57735, 0.1],
    "constant --lr_constant_plus_cooldown --lr_constant_plus_cooldown_frac 0.334": [
        *(0, 0.25, 1, 1, 1, 0.220577, 0.1, 0.1)
    ],
    f"infinite-cosine {INFINITE}": [0, 0.25, 1, 0.75, 0.5, 0.223607, 0.1, 0.1],
    f"infinite-inv-square-root {INFINITE}": [0, 0.25, 1, 0.576406, 0.5, 0.223607, 0.1, 0.1],
}


def flags(more=""):
    return f"{BASE} --train-iters 12 {more}"


@pytest.mark.parametrize("unit", LENGTHS)
@pytest.mark.parametrize("style", RATES, ids=lambda style: style.split()[0])
def test_every_style_gives_its_rates_in_every_unit(style, unit):
    recipe = schuss.load_recipe(f"{BASE} {LENGTHS[unit]} --lr-decay-style {style}")
    assert rates(recipe, POSITIONS) == pytest.approx(RATES[style], abs=1e-6)


def test_a_warm_up_fraction_is_not_rounded():
    recipe = schuss.load_recipe(flags("--lr-warmup-fraction 0.125"))
    assert rates(recipe, [1, 2]) == pytest.approx([1 / 1.5, 1 - 0.9 * 0.5 / 10.5])


def test_an_inverse_square_root_without_warm_up_counts_samples():
    recipe = schuss.load_recipe(flags("--lr-decay-style inverse-square-root --min-lr 0.2"))
    assert rates(recipe, [0, 1, 2, 9]) == pytest.approx([1, 8**-0.5, 0.25, 0.2])


@pytest.mark.parametrize(("first", "increment", "samples"), [(2, 2, 50), (1, 1, 9), (4, 4, 0), (8, 2, 30)])
def test_a_growing_batch_moves_the_schedule_by_its_samples(first, increment, samples):
    ramp = f"--rampup-batch-size {first} {increment} {samples}"
    recipe = schuss.load_recipe(f"{BASE} --train-samples 2000 --lr-warmup-samples 1000 {ramp}")
    consumed = 0
    for n in range(30):
        assert recipe.lr_at(n) == pytest.approx(consumed / 1000)
        stage = math.floor(consumed * (8 - first) / increment / samples) if consumed < samples else 8
        consumed += min(8, first + increment * stage)


def test_the_weight_decay_ramp_leaves_biases_and_vectors_alone():
    groups = groups_by_name(
        flags("--weight-decay-incr-style cosine --start-weight-decay 0 --end-weight-decay 0.1")
    )
    decays = [groups["embedding.weight"].value_at("weight_decay", n) for n in POSITIONS]
    assert decays == pytest.approx([0, 0.00170371, 0.025, 0.05, 0.075, 0.0982963, 0.1, 0.1], abs=1e-7)
    for name in ("blk.ln.weight", "blk.ln.bias", "blk.fc.bias"):
        assert groups[name].value_at("weight_decay", 8) == 0


def test_a_predicate_replaces_the_choice_of_undecayed_parameters():
    decays = option_by_name(flags(), "weight_decay", predicates={"no_decay": lambda name, p: "head" in name})
    assert [name for name, decay in decays.items() if decay == 0] == ["head.weight"]


def test_the_head_may_have_a_rate_of_its_own():
    with pytest.warns(UserWarning, match="vision fine-tuning"):
        peaks = option_by_name(flags("--head-lr-mult 10"), "lr")
    assert {name: lr for name, lr in peaks.items() if lr != 1} == {"head.weight": 10}


def test_flags_read_the_same_as_a_list_as_text_and_as_json(tmp_path):
    words = [
        "--optimizer",
        "AdamW",
        "--adam-beta2=0.95",
        "--lr",
        1,
        "--lr",
        2e-3,
        "--min-lr 2e-4",
        "--seed",
        "-1",
    ]
    words += ["--lr-decay-style", "cosine", "--train-samples", "96", "--lr-warmup-samples", "32"]
    words += ["--global-batch-size", "8", "--weight-decay", "0.1", "--clip-grad", "0.5"]
    (tmp_path / "flags.json").write_text(json.dumps(words))
    (tmp_path / "run.sh").write_text("#!/bin/sh\npython -u pretrain.py " + " \\\n  ".join(map(str, words)))
    for source in (words, tmp_path / "flags.json", tmp_path / "run.sh"):
        assert schuss.load_recipe(source).to_dict() == schuss.load_recipe(SAMPLES["megatron"]).to_dict()


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--optimizer adam --ds_fused_adam", {"rule": "adamw"}),
        ("--optimizer adam --cpu-optimizer", {"rule": "adamw", "offload": True}),
        ("--optimizer adam8bit", {"rule": "adamw", "state_dtype": "int8"}),
        (
            "--optimizer adamwschedulefree --lr-warmup-iters 4",
            {"rule": "adamwschedulefree", "warmup_steps": None},
        ),
        ("--optimizer sgdschedulefree", {"rule": "sgdschedulefree", "momentum": 0.9}),
        ("--optimizer apex.sgd", {"rule": "sgd", "momentum": 0.9}),
        ("--optimizer sophiag --sophiag-rho 0.02", {"rule": "sophiag", "betas": [0.9, 0.95], "rho": 0.02}),
        ("--optimizer ds.fusedlamb --adam-eps 1e-6", {"rule": "ds.fusedlamb", "eps": 1e-6}),
        ("--clip-grad 0 --bf16", {"max_grad_norm": None, "loss_scale": None}),
        ("--fp16 --loss-scale 64", {"loss_scale": 64}),
        ("--use-distributed-optimizer --create-moe-param-group", {"shard": True, "moe_groups": True}),
        ("--optimizer adam --use-mcore-models", {"rule": "adamw"}),
        ("--log-num-zeros-in-grad --log-interval 7", {"metrics_every": 7}),
        ("--optimizer adafactor --beta1 0.9", {"beta1": 0.9}),
        ("--optimizer adafactor --beta1 0", {"beta1": None}),
        (
            "--optimizer galore_adamw --rank 4 --update_proj_gap 50 --galore-scale 2 --proj_type left",
            {"rank": 4, "update_proj_gap": 50, "scale": 2, "proj_type": "left"},
        ),
    ],
)
def test_flags_mean_what_they_do_in_megatron(more, expected):
    recipe = schuss.load_recipe(flags(more)).to_dict()
    assert {key: recipe.get(key) for key in expected} == expected


def test_fp16_scales_the_loss_as_megatron_does():
    scale = schuss.load_recipe(flags("--fp16 --hysteresis 3")).to_dict()["loss_scale"]
    assert [scale[key] for key in ("style", "initial", "window", "hysteresis")] == [
        "megatron",
        2**32,
        1000,
        3,
    ]


def test_with_deepspeed_its_config_clips_and_scales_and_the_flags_do_the_rest(tmp_path):
    ignored = {"type": "OneBitAdam", "params": {"lr": "auto"}}
    config = {"optimizer": ignored, "gradient_clipping": 3, "fp16": {"enabled": True, "loss_scale": 8}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    (tmp_path / "flags").write_text(flags("--fp16 --clip-grad 1 --deepspeed --deepspeed_config ds.json"))
    with pytest.warns(UserWarning, match="--clip-grad.*no effect"):
        recipe = schuss.load_recipe(tmp_path / "flags").to_dict()
    assert [recipe[key] for key in ("rule", "lr", "max_grad_norm", "loss_scale")] == ["adamw", 1, 3, 8]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--optimizer adam", "adds the decay to the gradient"),
        ("--optimizer sgd --adam-eps 1", "--adam-eps' has no effect"),
        ("--use-checkpoint-opt_param-scheduler", "only the position"),
        ("--no-load-lr-state", "takes the rate from the flags"),
        ("--finetune", "do not load the optimizer's state"),
        ("--beta1 0.9", "--beta1' has no effect"),
        ("--bf16 --seed 1 ${MORE_FLAGS}", "MORE_FLAGS.* is not expanded"),
    ],
)
def test_what_may_surprise_is_a_warning(more, message):
    with pytest.warns(UserWarning, match=message):
        schuss.load_recipe(flags(more))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--lr $LR", "--lr.*not expanded"),
        ("--lr", "--lr.*without a value"),
        ("--clip-grad 1 5", "--clip-grad"),
        ("--weight_decay 0.1", "Did you mean '--weight-decay'"),
        ("\u2013weight-decay 0.1", "Did you mean '--weight-decay'"),
        ("--decoupled-lr 0.1", "--decoupled-lr"),
        ("--optimizer muon --ckpt-format torch_dist", "muon of Megatron-LM"),
        ("--warmup 0.1", "--lr-warmup-fraction"),
        ("--lr-warmup-samples 8", "mix samples with iterations"),
        ("--lr-warmup-iters 12", "must end before"),
        ("--lr-warmup-iters 2 --lr-warmup-fraction 0.1", "exclude each other"),
        ("--min-lr 2", "--min-lr"),
        ("--fp16 --bf16", "exclude each other"),
        ("--end-weight-decay 0.1", "--weight-decay-incr-style"),
        ("--deepspeed --deepspeed_config absent.json", "absent.json"),
        ('MORE="--adam-eps 1"', "MORE holds flags"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(more, cause):
    with pytest.raises(ValueError, match=cause):
        quietly(flags(more))


def test_a_constant_decay_beside_a_ramp_is_a_warning():
    ramp = "--weight-decay-incr-style linear --start-weight-decay 0 --end-weight-decay 0.1"
    with pytest.warns(UserWarning, match="'--weight-decay' has no effect"):
        schuss.load_recipe(f"--optimizer adamw --lr 1 --train-iters 9 --weight-decay 0.3 {ramp}")
