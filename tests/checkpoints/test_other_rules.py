"""A checkpoint of another rule gives up its options, and one of the same rule never does."""

import itertools

import pytest
import torch
from runs import layer, train, warnings_of_schuss

import schuss
from support import assert_same_bits


@pytest.mark.parametrize(
    ("make_saver", "rule", "options", "kept"),
    [
        (torch.optim.AdamW, "lion", {}, {"exp_avg"}),
        (torch.optim.AdamW, "lamb", {}, {"exp_avg", "exp_avg_sq"}),
        (torch.optim.AdamW, "sgd", {}, set()),
        (torch.optim.AdamW, "sgd", {"momentum": 0.9}, set()),
        (torch.optim.RMSprop, "sgd", {}, set()),
        (schuss.AdamW, "muon", {}, set()),
        (schuss.Lamb, "adamw", {}, {"exp_avg", "exp_avg_sq"}),
        (schuss.Lion, "sgd", {}, set()),
        (schuss.Muon, "sgd", {"momentum": 0.9}, {"momentum_buffer"}),
        (lambda params, **options: schuss.Optimizer(params, "sophiag", **options), "lion", {}, {"exp_avg"}),
    ],
)
def test_another_rules_checkpoint_loads_with_a_warning_and_without_its_options(
    make_saver, rule, options, kept
):
    p = layer().weight
    saver = train(make_saver([p], lr=0.02, weight_decay=0.3), range(2))
    ours = schuss.Optimizer([p], rule, **options)
    before = dict(ours.param_groups[0])

    with warnings_of_schuss() as messages:
        ours.load_state_dict(saver.state_dict())

    assert [f"another rule than '{rule}'" in message for message in messages] == [True]
    assert ours.param_groups[0] == before
    assert ours.state[p].keys() == {"step", *kept}
    for key in kept:
        assert_same_bits(ours.state[p][key], saver.state[p][key])
    assert train(ours, [2]).param_groups[0]["params"][0].isfinite().all()


def test_another_class_of_the_same_rule_brings_its_options():
    p = layer().weight
    saved = train(schuss.Lion([p], lr=0.02), [0]).state_dict()
    saved["param_groups"][0]["eps"] = 1e-8  # as bitsandbytes' Lion has
    ours = schuss.Lion([p])
    with warnings_of_schuss() as messages:
        ours.load_state_dict(saved)
    assert (ours.param_groups[0]["lr"], messages) == (0.02, [])


def test_a_group_that_names_its_rule_is_not_judged_by_its_other_keys():
    p = layer().weight
    saver = schuss.Optimizer([{"params": [p], "lr_decay": 0.9}], "lion", lr=0.02)  # also Adagrad's option
    with pytest.warns(UserWarning, match="'lr_decay' in group 0 has no effect"):
        saved = train(saver, [0]).state_dict()
    ours = schuss.Lion([p])
    with warnings_of_schuss() as messages:
        ours.load_state_dict(saved)
    assert (ours.param_groups[0]["lr"], messages) == (0.02, [])


# The first has the same state as the second, and no option that only its own rule has.
LOOK_ALIKE = {
    *itertools.permutations(("Adam", "AdamW")),
    *(("RAdam", other) for other in ("Adam", "AdamW", "Lamb", "StableAdamW")),
    ("AdamWScheduleFree", "RAdamScheduleFree"),
}


def test_each_class_tells_the_checkpoints_of_the_others_from_its_own():
    """They save no name, and a new rule changes which options belong to one rule only."""

    def start(name):
        group = {"params": [torch.nn.Parameter(torch.ones(4, 4))]} | ({"rank": 2} if "GaLore" in name else {})
        return getattr(schuss, name)([group], **({"momentum": 0.9} if name == "SGD" else {}))

    def saved_by(name):
        (opt := start(name)).train()
        return train(opt, [0]).state_dict()

    def loads_in_silence(saved, name):
        with warnings_of_schuss() as messages:
            try:
                start(name).load_state_dict(saved)
            except ValueError:
                return False
        return not messages

    names = {name for name in schuss.__all__ if hasattr(getattr(schuss, name), "step")} - {"Optimizer"}
    saved = {name: saved_by(name) for name in names}
    silent = {pair for pair in itertools.product(names, names) if loads_in_silence(saved[pair[0]], pair[1])}
    assert silent == {(name, name) for name in names} | LOOK_ALIKE
