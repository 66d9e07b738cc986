"""What axolotl and LLaMA-Factory add to Trainer's arguments. The values are known answers."""

import pytest
from samples import groups_by_name, model_with, option_by_name, rates, small_model

import schuss

AXOLOTL = {"base_model": "tiny", "learning_rate": 1, "weight_decay": 0.1, "max_steps": 10}
FACTORY = {"finetuning_type": "lora", "learning_rate": 1, "weight_decay": 0.1, "max_steps": 10}
LORA = ["q.lora_A.default.weight", "q.lora_B.default.weight", "q.bias"]
LORA += ["embed.lora_embedding_A.default", "embed.lora_embedding_B.default"]


def rate_and_decay(config, names):
    groups = groups_by_name(config, model_with(names))
    return [(groups[name].options["lr"], groups[name].options["weight_decay"]) for name in names]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (AXOLOTL | {"warmup_steps": 1}, [0, 0.5, 1, 0.5, 0.038060]),
        (AXOLOTL | {"warmup_ratio": 0.29, "cosine_min_lr_ratio": 0.2}, [0, 0.5, 1, 0.6, 0.230448]),
        (AXOLOTL | {"warmup_steps": 2, "lr_quadratic_warmup": True}, [0, 0.25, 1, 0.5, 0.038060]),
        (
            AXOLOTL | {"warmup_steps": 2, "cosine_min_lr_ratio": 0.2, "cosine_constant_lr_ratio": 0.8},
            [0, 0.5, 1, 0.4, 0.2],
        ),
        (AXOLOTL | {"max_steps": 100, "lr_scheduler": "constant_with_warmup"}, [0, 1 / 3, 2 / 3, 1, 1]),
        (
            FACTORY | {"lr_scheduler_type": "warmup_stable_decay", "warmup_steps": 1},
            [0, 1, 1, 0.75, 0.066987],
        ),
    ],
)
def test_their_own_schedules(config, expected):
    assert rates(schuss.load_recipe(config), [0, 1, 2, 6, 9]) == pytest.approx(expected, abs=1e-6)


def test_axolotls_embeddings_and_lr_groups_have_rates_of_their_own():
    names = ["embed_tokens.weight", "lm_head.weight", "a.q.weight", "a.q.bias", "a.k.weight", "b.weight"]
    groups = [{"name": "q", "modules": ["q", "head"], "lr": 2}, {"name": "a", "modules": ["a."], "lr": 3}]
    found = rate_and_decay(AXOLOTL | {"embedding_lr": 0.5, "lr_groups": groups}, names)
    assert found == [(0.5, 0), (0.5, 0), (2, 0.1), (1, 0), (3, 0.1), (1, 0.1)]
    assert rate_and_decay(AXOLOTL, names[:1]) == [(1, 0.1)]


def test_lora_plus_differs_between_the_two():
    with pytest.warns(UserWarning, match="'weight_decay' has no effect"):
        found = rate_and_decay(AXOLOTL | {"loraplus_lr_ratio": 4}, LORA)
    assert found == [(1, 0), (4, 0), (4, 0), (1e-6, 0), (1e-6, 0)]
    found = rate_and_decay(FACTORY | {"loraplus_lr_ratio": 4}, LORA)
    assert found == [(1, 0.1), (4, 0.1), (4, 0), (1, 0.1), (1e-6, 0.1)]


@pytest.mark.parametrize(
    ("config", "betas"),
    [(AXOLOTL | {"optimizer": "muon"}, [0.95, 0.95]), (FACTORY | {"use_muon": True}, [0.9, 0.999])],
)
def test_their_muon_goes_by_names_and_decays_everything(config, betas):
    groups = groups_by_name(
        config, model_with(["embed_tokens.weight", "fc.weight", "fc.bias", "lm_head.weight"])
    )
    assert [name for name, group in groups.items() if group.options["rule"] == "muon"] == ["fc.weight"]
    assert list(groups["fc.bias"].options["betas"]) == betas
    assert {group.options["weight_decay"] for group in groups.values()} == {0.1}


def test_llama_factorys_galore_projects_its_targets():
    config = FACTORY | {
        "use_galore": True,
        "galore_rank": 2,
        "galore_target": "fc,absent",
        "galore_layerwise": True,
    }
    assert [name for name, rule in option_by_name(config, "rule").items() if "galore" in rule] == [
        "blk.fc.weight"
    ]
    (group,) = (group for group in schuss.build(small_model(), config).param_groups if group.get("rank"))
    assert [group[key] for key in ("rank", "scale", "eps", "in_backward")] == [2, 2, 1e-8, True]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (AXOLOTL | {"relora": True}, "ReLoRA"),
        (AXOLOTL | {"lr_scheduler": "rex"}, "is rex"),
        (AXOLOTL | {"optimizer": "came_pytorch"}, "Choose from"),
        (AXOLOTL | {"learning_rate": None}, "'learning_rate' is missing"),
        (FACTORY | {"use_badam": True}, "BAdam"),
        (FACTORY | {"tensor_model_parallel_size": 1}, "Megatron trainer"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(config, cause):
    with pytest.raises(ValueError, match=cause):
        schuss.load_recipe(config)
