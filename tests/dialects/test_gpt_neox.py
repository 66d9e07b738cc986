"""GPT-NeoX's configs. It is no package, so the rates here are known answers."""

import pytest
from samples import SAMPLES, option_by_name, parsed, rates

import schuss

RATES = {
    "linear": [1 / 3, 1 / 3, 1, 2 / 3, 1 / 9, 0.1],
    "cosine": [1 / 3, 1 / 3, 1, 0.775, 0.127138, 0.1],
    "exponential": [1 / 3, 1 / 3, 1, 0.793739, 0.540101, 0.500074],
    "constant": [1 / 3, 1 / 3, 1, 1, 1, 1],
}


@pytest.mark.parametrize("style", RATES)
def test_the_schedule_comes_from_the_top_level(style):
    recipe = schuss.load_recipe(parsed("gpt-neox") | {"lr-decay-style": style})
    assert [rate / 2e-3 for rate in rates(recipe, [0, 1, 3, 6, 11, 12])] == pytest.approx(
        RATES[style], abs=1e-6
    )


def test_the_decay_comes_from_the_top_level_and_spares_norms_and_biases():
    decays = option_by_name(SAMPLES["gpt-neox"], "weight_decay")
    assert {name for name, decay in decays.items() if decay == 0.05} == {
        *("embedding.weight", "blk.fc.weight", "head.weight")
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("more", "initial"),
    [
        ({"fp16": {"fp16": True, "enabled": True, "initial_scale_power": 12}}, 2**12),
        ({"precision": "fp16"}, 2**16),
        ({"fp16": {"enabled": True, "type": "bfloat16"}}, None),
    ],
)
def test_only_float16_scales_the_loss(more, initial):
    assert (
        schuss.load_recipe(parsed("gpt-neox") | more).to_dict().get("loss_scale", {}).get("initial")
        == initial
    )


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"use_mup": True}, "use_mup"),
        ({"optimizer": {"type": "sm3"}}, "GPT-NeoX's sm3"),
        ({"optimizer": {"params": {"weight_decay": 0.1}}}, "params.weight_decay"),
        ({"train_iters": 5}, "repeated"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(more, cause):
    with pytest.raises(ValueError, match=cause):
        schuss.load_recipe(parsed("gpt-neox") | more)
