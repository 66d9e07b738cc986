"""The recipes and the Sophia loop under examples/."""

import re
import runpy
from pathlib import Path

import pytest

import schuss
from schuss._tools.demo.model import GPT
from schuss._tools.demo.text import Corpus
from schuss._tools.demo.training import train

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = sorted(path.stem for path in EXAMPLES.glob("recipes/*.yaml"))


def train_briefly(name, steps):
    model, corpus = GPT(width=32, layers=1), Corpus(context=16)
    opt = schuss.build(model, EXAMPLES / "recipes" / f"{name}.yaml", total_steps=steps)
    return opt, train(model, opt, corpus.batches(), steps, held_out=corpus.held_out(), evaluations=2)


@pytest.mark.parametrize("name", NAMES)
def test_each_recipe_lowers_the_loss_in_the_demos_loop(name):
    opt, history = train_briefly(name, 40)

    assert {
        group["rule"] for group in opt.param_groups if "blocks.0.attn.out.weight" in group["param_names"]
    } == {"muon" if name == "nanochat" else name}
    assert history.final_held_out < history.losses[0] - 0.5


def test_the_demos_loop_refreshes_sophias_hessian():
    opt, _ = train_briefly("sophiag", 2)

    assert all(state["hessian"].any() for state in opt.state.values())


def test_the_sophia_example_learns_and_leaves_sign_descent(capsys):
    runpy.run_path(str(EXAMPLES / "sophia.py"))["main"](11)

    first, last = re.findall(r"loss (\S+) +unclipped (\S+)", capsys.readouterr().out)
    assert float(last[0]) < float(first[0]) - 0.5
    assert 0 < float(last[1]) < 1


def test_nanochats_momentum_rises_and_falls_for_the_matrices_alone():
    groups = schuss.plan(GPT(), EXAMPLES / "recipes" / "nanochat.yaml", total_steps=1000).groups
    for options in (group.options for group in groups):
        if options["rule"] == "adamw":
            assert not any(
                options[key] for key in ("momentum_schedule", "weight_decay_schedule", "cautious_wd")
            )
            continue
        momentum = schuss.Recipe(lr=1, schedule=options["momentum_schedule"]).lr_at
        assert list(map(momentum, (0, 100, 350, 1000))) == pytest.approx([0.85, 0.97, 0.97, 0.9], abs=1e-4)
