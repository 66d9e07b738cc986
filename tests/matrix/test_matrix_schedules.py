"""`momentum_schedule` and `beta2_schedule` on the matrix rules, against a loop that writes the option."""

import pytest
from matrix_rules import NANOCHAT, RULES, assert_same_course, errors, run

RAMP = {"shape": "linear", "start": 0.3, "end": 0.9, "length": 6}
GRAFTED = {"grafting_config": {"beta2": 0.9, "epsilon": 1e-8}}
# Until Shampoo's factors have full rank, rounding sets their least eigenvalues.
PLAIN = {"grafting_config": None, "epsilon": 0.1}


def case(name, schedule, option, position=None, **options):
    rule = NANOCHAT if name == "nanochat" else RULES[name]
    return pytest.param(rule, schedule, option, position, options, id=f"{name}-{schedule}-{list(options)}")


@pytest.mark.parametrize(
    ("rule", "schedule", "option", "position", "options"),
    [
        case("nanochat", "momentum_schedule", "momentum"),
        case("nanochat", "beta2_schedule", "beta2"),
        case("normuon", "momentum_schedule", "mu"),
        case("normuon", "beta2_schedule", "muon_beta2"),
        case("dion", "momentum_schedule", "mu"),
        case("dion2", "momentum_schedule", "ef_decay"),
        case("galore_adafactor", "momentum_schedule", "beta1"),
        *(
            case(name, schedule, "betas", position, **options)
            for position, schedule in enumerate(["momentum_schedule", "beta2_schedule"])
            for name, options in [
                ("shampoo", GRAFTED),
                ("shampoo", PLAIN),
                ("soap", {}),
                ("soap", {"shampoo_beta": 0.8}),
                ("galore_adamw", {}),
            ]
        ),
    ],
)
def test_a_schedule_gives_the_steps_of_writing_the_option(rule, schedule, option, position, options, device):
    by_hand = rule.on(device, **options)
    (group,) = by_hand.param_groups
    for step in range(8):
        value = 0.3 + 0.6 * min(1, step / 6)
        if position is not None:
            value = tuple(value if i == position else beta for i, beta in enumerate(group[option]))
        group[option] = value
        run(by_hand, [step])

    assert_same_course(run(rule.on(device, **options, **{schedule: RAMP}), range(8)), by_hand, 1e-5)
    assert max(errors(run(rule.on(device, **options), range(8)), by_hand)) > 1e-3


@pytest.mark.parametrize(
    ("name", "schedule", "options"),
    [
        ("muon", "beta2_schedule", {}),
        ("dion", "beta2_schedule", {}),
        ("dion2", "beta2_schedule", {}),
        ("galore_adafactor", "beta2_schedule", {}),
        ("galore_adafactor", "momentum_schedule", {"beta1": None}),
    ],
)
def test_a_schedule_with_nothing_to_drive_is_refused(name, schedule, options):
    with pytest.raises(ValueError, match=f"'{schedule}'.*'{name}'"):
        RULES[name].on("cpu", **options, **{schedule: RAMP})
