"""Every optimizer that the codebases can name, and how their matrix rules are translated."""

import copy
import math
import os
from unittest import mock

import pytest
import torch
import yaml
from samples import groups_by_name, option_by_name, quietly, small_model
from torch import nn
from typer.testing import CliRunner

import schuss
from schuss.cli import app
from upstream import import_upstream

MEGATRON = (
    *("adam", "adamw", "apex.adam", "adam8bit", "sgd", "apex.sgd", "adamwschedulefree", "sgdschedulefree"),
    *("ds.fusedlamb", "ipex.lamb", "ipex.fusedlamb", "ds.onebitlamb", "sophiag", "adafactor"),
    *("galore_adamw", "galore_adamw8bit", "galore_adamw8bit_per_layer", "galore_adafactor"),
    *("galoreadamw", "galoreadamw8bit", "galoreadamw8bitperlayer"),
    *("dshampooadamw", "shampoo", "muon", "muonclip", "adopt"),
)
OLMO = ("lionw", "adamw", "decoupled_lionw")
OLMO_CORE = ("adamw", "adam", "skip_step_adamw", "lion", "skip_step_lion", "muon", "nor_muon", "dion", "noop")
REFUSED = ("adopt", "muonclip", "noop", "ds.onebitlamb")


def megatron(name, more=""):
    return f"--optimizer {name} --lr 0.01 --train-iters 20 {more}"


def olmo(name):
    return {"optimizer": {"name": name, "learning_rate": 0.01}, "scheduler": {"t_warmup": 0}}


def deepspeed(params, **others):
    return {"optimizer": {"type": "Muon", "params": params}, "gradient_clipping": 0, **others}


CONFIGS = {
    **{f"megatron-{name}": megatron(name.upper()) for name in MEGATRON},
    **{f"olmo-{name}": olmo(name) for name in OLMO},
    **{f"olmo_core-{name}": {"type": name, "lr": 0.01} for name in OLMO_CORE},
    "deepspeed-muon": deepspeed({}),
}


def pick(options, *keys):
    return [options.get(key) for key in keys]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CONFIGS)
def test_an_optimizer_name_builds_and_trains_or_is_refused_by_name(case, device):
    name = case.partition("-")[2]
    model, tokens = small_model().to(device), torch.arange(11, device=device)
    if name in REFUSED:
        with pytest.raises(ValueError, match=f"(?i){name}.*which schuss does not have"):
            schuss.build(model, CONFIGS[case])
        return
    before = copy.deepcopy(model)
    opt = schuss.build(model, CONFIGS[case], **{"rank": 2} if "galore" in name else {})
    opt.train()
    losses = []
    for _ in range(5):
        losses.append(nn.functional.cross_entropy(model(tokens), tokens))
        losses[-1].backward()
        assert (model.head.weight.grad is None) == name.endswith("layer")
        opt.step()
        opt.zero_grad()
    assert losses[-1] < losses[0]
    assert not any(map(torch.equal, model.parameters(), before.parameters()))
    if "galore" in name:
        decay = math.prod(1 - 0.01 * 0.01 * (1 - n / 20) for n in range(5))
        change = model.blk.fc.weight - decay * before.blk.fc.weight
        assert torch.linalg.matrix_rank(change, rtol=1e-3) == 2


@pytest.mark.parametrize(
    "case", ["megatron-galore_adafactor", "megatron-muon", "olmo_core-dion", "deepspeed-muon"]
)
def test_a_converted_matrix_rule_loads_to_the_same_recipe(case, tmp_path):
    config, keywords = CONFIGS[case], {"rank": 2} if "galore" in case else {}
    (tmp_path / "config").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
    settings = [f"--set={key}={value}" for key, value in keywords.items()]
    (tmp_path / "recipe").write_text(
        CliRunner().invoke(app, ["convert", str(tmp_path / "config"), *settings]).stdout
    )
    assert schuss.load_recipe(tmp_path / "recipe") == schuss.load_recipe(config, **keywords)


@pytest.mark.parametrize("case", ["megatron-shampoo", "megatron-muon", "olmo_core-muon", "deepspeed-muon"])
def test_the_keyword_rule_replaces_a_matrix_rule_everywhere(case):
    assert set(option_by_name(quietly(CONFIGS[case], rule="lion"), "rule").values()) == {"lion"}


def test_megatrons_muon_takes_every_matrix_without_a_long_side_and_decays_everything():
    model = small_model()
    model.embedding = nn.Embedding(10_001, 8)
    more = "--weight-decay 0.3 --muon-momentum 0.8 --muonadamw-beta2 0.7"
    options = {name: group.options for name, group in groups_by_name(megatron("muon", more), model).items()}
    assert {name for name in options if options[name]["rule"] == "muon"} == {"blk.fc.weight", "head.weight"}
    assert {(one["lr"], one["weight_decay"]) for one in options.values()} == {(0.01, 0.3)}
    keys = ("momentum", "momentum_sum", "nesterov", "ns_steps", "adjust_lr_fn")
    assert pick(options["head.weight"], *keys) == [0.8, True, True, 6, "match_rms_adamw"]
    keys = ("rule", "betas", "eps", "eps_before_correction")
    assert pick(options["embedding.weight"], *keys) == ["adamw", [0.9, 0.7], 1e-12, True]


@pytest.mark.parametrize(
    ("name", "more", "expected"),
    [
        ("shampoo", "", [[0.9, 0.999], 1e-12, 1e-5, 8192, 100, {"beta2": 0.999, "epsilon": 1e-8}]),
        (
            "dshampooadamw",
            "--adam-beta2 0.5 --adam-eps 0.1 --dshampooadamw-eps 0.2 --dshampooadamw-precondition-freq 3 "
            "--dshampooadamw-max-preconditioner-dim 4",
            [[0.9, 0.5], 0.2, 0.01, 4, 3, {"beta2": 0.5, "epsilon": 0.1}],
        ),
    ],
)
def test_megatrons_shampoo_takes_every_parameter(name, more, expected):
    groups = groups_by_name(megatron(name, more))
    assert {group.options["rule"] for group in groups.values()} == {"shampoo"}
    keys = ("betas", "epsilon", "weight_decay", "max_preconditioner_dim", "precondition_frequency")
    assert pick(groups["embedding.weight"].options, *keys, "grafting_config") == expected
    assert groups["blk.fc.bias"].options["weight_decay"] == 0


@pytest.mark.parametrize("name", ["galore_adamw", "galore_adamw8bit", "galore_adafactor"])
def test_megatrons_galore_gives_the_other_parameters_its_rule_without_a_projection(name, device):
    model = small_model().to(device)
    model.head = nn.Linear(8, 1024, bias=False, device=device)  # large enough for 8-bit state
    twin = copy.deepcopy(model)
    flags = megatron(name, "--clip-grad 0 --lr-decay-style constant --weight-decay 2")
    fixed_rate = {"scale_parameter": False, "relative_step": False} if "adafactor" in name else {}
    groups = [{"params": [twin.head.weight]}, {"params": [twin.blk.fc.weight], "rank": 2}]
    both = (
        schuss.build(model, flags, rank=2),
        schuss.Optimizer(groups, rule=name, lr=0.01, weight_decay=2, **fixed_rate),
    )
    for _ in range(2):
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            param.grad = other.grad = 1e-6 * torch.randn_like(param)
        for opt in both:
            opt.step()
    assert torch.equal(model.head.weight, twin.head.weight)
    assert torch.equal(model.blk.fc.weight, twin.blk.fc.weight)


@pytest.mark.parametrize("name", [name for name in MEGATRON if "galore" in name])
def test_galore_without_a_rank_says_how_to_give_one(name):
    with pytest.raises(ValueError, match=r"needs a rank.*keyword rank=128.*--set rank=128"):
        schuss.load_recipe(megatron(name))


def test_galore_per_layer_cannot_clip_by_the_global_norm(recwarn):
    name = "galore_adamw8bit_per_layer"
    schuss.build(small_model(), megatron(name, "--clip-grad 0"), rank=2)
    assert schuss.load_recipe(megatron(name), rank=2, in_backward=False).to_dict()["max_grad_norm"] == 1
    assert not recwarn
    with pytest.warns(UserWarning, match="clipping at 2 is off.*galore_adamw8bit to clip"):
        assert schuss.load_recipe(megatron(name, "--clip-grad 2"), rank=2).to_dict()["max_grad_norm"] is None
    with pytest.raises(ValueError, match=r"'max_grad_norm'.*'in_backward'"):
        schuss.build(small_model(), megatron(name), rank=2, max_grad_norm=1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (megatron("muon", "--muon-nesterov False"), "takes any word for true"),
        (megatron("muon", "--adam-beta2 0.9"), "--adam-beta2' has no effect"),
        (megatron("adamw", "--muon-momentum 0.9"), "--muon-momentum' has no effect"),
        (megatron("shampoo", "--weight-decay 0.1"), "drops --weight-decay"),
        (deepspeed({"nesterov": False}), "nesterov' has no effect"),
    ],
)
def test_what_may_surprise_is_a_warning(config, message):
    with pytest.warns(UserWarning, match=message):
        schuss.load_recipe(config)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (megatron("muon", "--muon-scale-mode spectral"), "--muon-scale-mode"),
        (deepspeed({"ns_method": "svd"}), "ns_method"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(config, cause):
    with pytest.raises(ValueError, match=cause):
        schuss.load_recipe(config)


@pytest.mark.parametrize("params", [{}, {"lr": 0.1, "adam_lr": 0.03, "weight_decay": 0.2, "momentum": 0.5}])
def test_deepspeeds_muon_steps_as_it_does_in_deepspeed(params, device, monkeypatch):
    package = pytest.importorskip("deepspeed")
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):  # or their decorators would import Inductor
        from deepspeed.runtime.zero.muon import muon_optimizer, original_muon

    monkeypatch.setattr(original_muon, "ns_compute_dtype", lambda method: torch.float32)
    theirs = small_model()
    theirs.more = nn.ModuleDict(
        {"Embed": nn.Linear(4, 4), "c1": nn.Conv1d(5, 2, 3), "c2": nn.Conv2d(2, 9, 2)}
    )
    model = copy.deepcopy(theirs).to(device)
    package.set_optimizer_flags(type("Config", (), {"optimizer_name": "muon"}), theirs)
    groups = package.DeepSpeedEngine._muon_param_groups(theirs.parameters(), params)
    both = muon_optimizer.MuonWithAuxAdam(groups), schuss.build(model, deepspeed(params), ns_dtype="fp32")
    for _ in range(3):
        for param, other in zip(model.parameters(), theirs.parameters(), strict=True):
            other.grad = torch.randn_like(other)
            param.grad = other.grad.to(device, copy=True)
        with torch.compiler.set_stance("force_eager"):
            for opt in both:
                opt.step()
    # Five iterations in fp32 are good to about 2e-5 of an update.
    torch.testing.assert_close(model.cpu().state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("WarmupLR", {"warmup_min_lr": 1e-4}),
        ("WarmupLR", {"warmup_max_lr": 5e-3}),
        ("WarmupCosineLR", {"total_num_steps": 8}),
    ],
)
def test_deepspeeds_schedulers_treat_muons_two_rates_as_they_do_in_deepspeed(name, params):
    schedules = pytest.importorskip("deepspeed.runtime.lr_schedules")
    params = params | {"warmup_num_steps": 4}
    rates = {"blk.fc.weight": 0.02, "blk.fc.bias": 1e-3}
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in rates.values()])
    theirs = getattr(schedules, name)(optimizer, **params)
    config = deepspeed({"lr": "auto", "muon_lr": 0.02}, scheduler={"type": name, "params": params})
    groups = groups_by_name(config, lr=params.get("warmup_max_lr", 1e-3))
    for n in range(8):
        expected = [group["lr"] for group in optimizer.param_groups]
        assert [groups[member].value_at("lr", n) for member in rates] == pytest.approx(expected)
        theirs.step()


def test_deepspeeds_auto_betas_and_eps_go_to_muons_adam():
    config = deepspeed({"betas": "auto", "eps": "auto", "adam_w_mode": False})
    groups = groups_by_name(config, betas=(0.1, 0.2), eps=0.3)
    assert pick(groups["blk.fc.bias"].options, "rule", "betas", "eps") == ["adam", [0.1, 0.2], 0.3]
    assert groups["blk.fc.weight"].options["eps"] == 1e-7


@pytest.mark.parametrize("kind", ["muon", "nor_muon", "dion"])
def test_each_parameters_rule_and_options_are_olmo_cores(kind):
    pytest.importorskip("olmo_core")
    core, models = import_upstream("olmo_core.optim"), import_upstream("olmo_core.nn.transformer")
    sizes = {"d_model": 16, "vocab_size": 32, "n_layers": 1, "n_heads": 2}
    dense = models.TransformerConfig.llama_like(**sizes, qk_norm=True)
    sparse = models.TransformerConfig.llama_like_moe(**sizes, num_experts=2, top_k=1, expert_hidden_size=8)
    for model in (config.build(init_device="meta") for config in (dense, sparse)):
        theirs = core.OptimConfig.from_dict({"type": kind})
        saved = theirs.as_config_dict()
        matrices = theirs.categorize_parameters(model)["matrix"]
        expected = {
            name: {"lr": theirs.lr, "weight_decay": theirs.weight_decay} | override.opts
            for override in theirs.default_group_overrides(model)
            for name in override.params
        }
        for config in ({"type": kind}, saved):
            groups = groups_by_name(config, model)
            assert groups.keys() == expected.keys()
            for name, group in groups.items():
                options = group.options
                assert options["rule"] == (kind.replace("_", "") if name in matrices else "adamw")
                assert pick(options, "lr", "weight_decay") == pick(expected[name], "lr", "weight_decay")
                if name in matrices:
                    assert options.get("mu", options.get("momentum")) == theirs.mu
                else:
                    assert options["betas"] == list(theirs.betas)


@pytest.mark.parametrize(
    ("stated", "adjustment"),
    [({}, "rms_norm"), ({"adjust_lr": "spectral_norm"}, "spectral_norm"), ({"adjust_lr": None}, "none")],
)
def test_olmo_cores_muon_has_the_form_of_the_dion_package(stated, adjustment):
    options = groups_by_name({"type": "muon", **stated})["blk.fc.weight"].options
    keys = ("momentum_sum", "nesterov", "ns_coefficients", "eps", "adjust_lr_fn")
    assert pick(options, *keys) == [True, False, "you", 1e-8, adjustment]
    options = groups_by_name({"type": "nor_muon", "muon_beta2": 0.5, **stated})["blk.fc.weight"].options
    assert pick(options, "adjust_lr", "muon_beta2") == [adjustment, 0.5]


def test_olmo_cores_overrides_and_fixed_fields_apply_to_a_matrix_rule():
    overrides = [{"params": ["head.*", "embedding.*"], "opts": {"lr": 0.5, "weight_decay": 0.3}}]
    groups = groups_by_name({"type": "dion", "compile": True, "group_overrides": overrides})
    for name in ("head.weight", "embedding.weight"):
        assert pick(groups[name].options, "lr", "weight_decay") == [0.5, 0.3]
    fixed = option_by_name({"type": "muon", "fixed_fields": ["initial_lr", "mu", "betas"]}, "fixed_fields")
    assert [fixed["blk.fc.weight"], fixed["blk.fc.bias"]] == [["lr", "momentum"], ["lr", "betas"]]
