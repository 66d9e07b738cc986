"""In a section that a dialect reads, no key is passed over unless it is known to be harmless."""

import copy
import warnings

import pytest
from samples import SAMPLES, parsed

import schuss

# These describe the model and the data. A dialect takes a few sizes from them.
NOT_OURS = {"model", "data", "data_loader", "job", "parallelism", "checkpoint"}


def sections(value):
    if isinstance(value, dict):
        yield value
        value = [item for key, item in value.items() if key not in NOT_OURS]
    for item in value if isinstance(value, list) else ():
        yield from sections(item)


def messages(config):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            schuss.load_recipe(config)
        except ValueError as error:
            return str(error)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("dialect", sorted(SAMPLES.keys() - {"megatron"}))
def test_a_new_key_in_any_section_is_a_warning_or_an_error(dialect):
    clean = parsed(dialect)
    passed_over = []
    for position, original in enumerate(sections(clean)):
        config = copy.deepcopy(clean)
        list(sections(config))[position]["brand_new"] = False
        if not messages(config):
            passed_over.append(list(original))
    assert passed_over == []


@pytest.mark.parametrize("flag", ["--brand-new", "--moe-router-lr", "--use-mup", "--lr_finder_steps"])
def test_a_new_flag_is_a_warning_even_in_a_family_of_harmless_ones(flag):
    flags = f"--optimizer adamw --lr 1 --train-iters 9 --moe-router-topk 2 --num-layers 2 {flag} 1"
    assert f"so not read: '{flag}'." in messages(flags)


def test_a_key_without_a_value_sets_nothing():
    assert not messages(parsed("olmo") | {"brand_new": None})


def test_many_unknown_keys_make_one_short_warning():
    assert "'k19' and 980 more." in messages(parsed("olmo") | {f"k{n}": 1 for n in range(1000)})


def test_a_callback_is_known_by_its_class():
    config = parsed("olmo-core")
    config["trainer"]["callbacks"] = {
        "a": {"_CLASS_": "olmo_core.train.callbacks.wandb.WandBCallback"},
        "wandb": {"_CLASS_": "mine.LayerDecayCallback"},
        "off": {"_CLASS_": "mine.LayerDecayCallback", "enabled": False},
        "checkpointer": {"save_interval": 9},
    }
    assert "so not read: 'trainer.callbacks.wandb'." in messages(config)
    config = parsed("cerebras")
    config["trainer"]["init"]["callbacks"] = [{"ComputeNorm": {}}, {"SelectiveGrad": {"sparsity": 0.5}}]
    assert "so not read: 'trainer.init.callbacks[1].SelectiveGrad'." in messages(config)


def test_mmengines_optimizer_is_not_taken_for_deepspeeds():
    with pytest.raises(ValueError, match="not DeepSpeed's config"):
        schuss.load_recipe({"optimizer": {"type": "AdamW", "lr": 0.5, "weight_decay": 0.1}})


@pytest.mark.parametrize("dialect", ["deepspeed", "olmo"])
def test_a_stray_key_of_another_codebase_does_not_change_the_dialect(dialect):
    config = parsed(dialect) | {"output_dir": "out", "num_epochs": 3}
    assert f"({dialect}): Not known, so not read: 'output_dir', 'num_epochs'." in messages(config)
