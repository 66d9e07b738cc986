"""DeepSpeed's `cycle_momentum` and `per_head_muon`, against DeepSpeed itself."""

import copy
from types import SimpleNamespace

import pytest
import torch
from samples import small_model

import schuss
from support import assert_near, give_gradients

CYCLE = {"cycle_min_lr": 1e-3, "cycle_max_lr": 1e-2, "cycle_first_step_size": 5}
PER_HEAD = {"optimizer": {"type": "Muon", "params": {"per_head_muon": True}}, "gradient_clipping": 0}
SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
LATENT = {"qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 6, "kv_lora_rank": 8}


def cycling(kind, params):
    scheduler = {"type": "OneCycle", "params": params}
    return {"optimizer": {"type": kind}, "scheduler": scheduler, "gradient_clipping": 0}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "cycle_second_step_size": 7,
            "cycle_first_stair_count": 3,
            "cycle_min_mom": 0.5,
            "cycle_max_mom": 0.95,
        },
    ],
)
def test_one_cycle_moves_the_betas_as_deepspeeds_does(changes):
    schedules = pytest.importorskip("deepspeed.runtime.lr_schedules")
    model = small_model()
    twin = copy.deepcopy(model)
    ours = schuss.build(model, cycling("Adam", CYCLE | changes))
    theirs = torch.optim.Adam(twin.parameters())
    scheduler = schedules.OneCycle(theirs, **CYCLE, **changes)
    for _ in range(16):
        give_gradients(list(model.parameters()), list(twin.parameters()))
        ours.step(), theirs.step(), scheduler.step()

    assert_near(list(model.parameters()), list(twin.parameters()))


@pytest.mark.parametrize("kind", ["SGD", "Muon"])
def test_one_cycle_leaves_the_momentum_of_a_rule_without_betas_alone(kind):
    groups = schuss.plan(small_model(), cycling(kind, CYCLE)).groups

    assert not any(group.options.get("momentum_schedule") for group in groups)


def transformer(kind, settings):
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        return transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(kind, **SMALL, **settings)
        )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"num_key_value_heads": 2, "head_dim": 8}),
        ("bert", {}),
        ("deepseek_v3", LATENT | {"num_key_value_heads": 4, "q_lora_rank": 8}),
        ("deepseek_v3", LATENT | {"num_key_value_heads": 4, "q_lora_rank": None}),
        ("qwen3_next", {"num_key_value_heads": 2, "head_dim": 8, "layer_types": ["full_attention"]}),
    ],
)
def test_per_head_muon_finds_the_heads_that_deepspeed_does(kind, settings):
    package = pytest.importorskip("deepspeed")
    model = transformer(kind, settings)
    groups = schuss.plan(model, PER_HEAD).groups
    config = SimpleNamespace(optimizer_name="muon", optimizer_params={"per_head_muon": True})
    package.set_optimizer_flags(config, model)

    ours = {name: group.options.get("num_heads") for group in groups for name in group.names}
    assert ours == {name: param.muon_num_heads for name, param in model.named_parameters()}
    assert any(ours.values())


def test_a_stated_cut_wins_over_the_heads():
    entries = [{"match": "*.q_proj.*", "split_sizes": [4, 12]}, {"match": "*.k_proj.*", "num_heads": 2}]
    groups = schuss.plan(transformer("llama", {}), rule="muon", per_head_muon=True, groups=entries).groups

    heads = {name.split(".")[-2]: group.options.get("num_heads") for group in groups for name in group.names}
    assert [heads[f"{layer}_proj"] for layer in "qkvo"] == [None, 2, 4, None]


def test_per_head_muon_without_any_heads_is_refused():
    for model in (transformer("gpt2", {}), small_model()):
        with pytest.raises(ValueError, match=r"'per_head_muon'.*give 'num_heads'"):
            schuss.plan(model, PER_HEAD)
