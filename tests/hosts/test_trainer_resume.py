"""Runs that move between schuss.hf.Trainer and the stock one, or whose arguments change on a resume."""

import pytest
import torch
from tiny_gpt2 import Trainers, assert_same_training, gpt2, logged, trained, weights

from support import assert_same_bits, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")


@pytest.fixture
def trainers(tmp_path):
    return Trainers(tmp_path)


def training_only(*parts):
    model = gpt2(tie_word_embeddings=False)
    for name, p in model.named_parameters():
        p.requires_grad_(any(part in name for part in parts))
    return model


@pytest.mark.parametrize(
    "parts",
    [("c_fc.weight",), ("ln_",), ("ln_f", "lm_head")],
    ids=["all decay", "none decays", "the first does not decay"],
)
@pytest.mark.parametrize("recipe", [{}, {"schedule": {"name": "linear"}}], ids=["scheduler", "schedule"])
def test_each_resumes_the_other_whatever_the_groups(trainers, parts, recipe):
    def ours(**arguments):
        return trainers.ours(recipe, training_only(*parts), **arguments)

    def stock(**arguments):
        return trainers.stock(None, training_only(*parts), **arguments)

    for first, second in ((stock, ours), (ours, stock)):
        straight = trained(first(save_strategy="steps"))
        assert_same_training(trained(second(), trainers.folder / "checkpoint-3"), straight)


def test_a_stock_run_goes_on_in_finer_groups_that_keep_their_own_rates(trainers):
    trained(trainers.stock(save_strategy="steps"))
    ours = trainers.ours({"groups": [{"match": "*wpe*", "lr_mult": 0.5}]}, max_steps=4)
    groups = trained(ours, trainers.folder / "checkpoint-3").optimizer.param_groups

    assert [group["initial_lr"] for group in groups] == [0.01, 0.005, 0.01]
    assert [logged(ours, f"optim/lr/{n}")[0] for n in range(3)] == pytest.approx([0.0075, 0.00375, 0.0075])


@pytest.mark.parametrize("decay", [{}, {"weight_decay": 0.2}], ids=["two groups", "one group"])
def test_8_bit_state_goes_on_in_the_stock_trainer_and_exactly_in_ours(trainers, decay):
    def model():
        return gpt2(n_inner=256)

    recipe = {"state_dtype": "int8", **decay}
    straight = trained(trainers.ours(recipe, model(), save_strategy="steps"))
    checkpoint = trainers.folder / "checkpoint-3"
    assert torch.uint8 in {entry.dtype for entry in snapshot(straight.optimizer).values()}

    resumed = trained(trainers.ours(recipe, model()), checkpoint)
    assert_same_bits(snapshot(resumed.optimizer), snapshot(straight.optimizer))
    assert_same_training(
        trained(trainers.stock(None, model()), checkpoint), trained(trainers.ours(decay, model()), checkpoint)
    )


@pytest.mark.parametrize("limit", [0.05, 0])
def test_a_new_max_grad_norm_holds_as_in_the_stock_trainer(trainers, limit):
    straight = trained(trainers.ours(save_strategy="steps"))
    ours, stock = (
        trained(make(max_grad_norm=limit), trainers.folder / "checkpoint-3")
        for make in (trainers.ours, trainers.stock)
    )
    assert_same_training(ours, stock, ("loss",))
    assert not any(map(torch.equal, weights(ours).values(), weights(straight).values()))


@pytest.mark.parametrize("recipe", [{}, {"schedule": {"name": "linear"}}], ids=["scheduler", "schedule"])
def test_a_new_learning_rate_holds_only_if_the_recipe_fixes_it(trainers, recipe):
    rates = logged(trained(trainers.ours(recipe, save_strategy="steps")), "learning_rate")

    def resumed(**fixed):
        trainer = trainers.ours(recipe | fixed, learning_rate=0.02)
        return logged(trained(trainer, trainers.folder / "checkpoint-3"), "learning_rate")[3:]

    with pytest.warns(UserWarning, match=r"lr=0.01 in place of 0.02"):
        assert resumed() == rates[3:]
    assert resumed(fixed_fields=["lr"]) == pytest.approx([2 * rate for rate in rates[3:]])
