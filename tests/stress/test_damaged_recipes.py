"""A damaged recipe trains, or is refused with a ValueError."""

import copy
import json
import random
import re
import warnings
from pathlib import Path

import pytest
from capped import capped
from mutations import ODD_VALUES, mutate, mutate_text
from subjects import every_subject

import schuss
from dialects.samples import SAMPLES, parsed, small_model
from pointwise_rules import advance, parameters, run, set_gradients
from schuss import _engine

ROOT = Path(__file__).parents[2]
SCHEDULES = [
    {"name": "wsd", "warmup_steps": 2, "total_steps": 9, "decay_fraction": 0.2},
    {"name": "cosine", "unit": "tokens", "tokens_per_step": [[2, 8], 16], "total_tokens": 99, "cycles": 2},
    {"sequence": [{"shape": "linear", "length": 2}, {"shape": "power", "exponent": 2, "length": 3}]},
    {"product": [0.5, {"compose": [{"shape": "log", "length": 4}, 2]}], "repeat": 3, "stair": 2},
]
ENTRIES = [
    {"role": ["norm", "bias"], "weight_decay": 0, "tag": "small"},
    {"any": [{"match": "head.*"}, {"not": {"ndim": [2]}}], "lr_mult": 0.5, "rule": "sgd"},
    {"tagged": "small", "module": "Layer*", "max_side": 8, "exclude": True},
]
# Options that have no default.
UNLISTED = ["flatten", "transposed", "split_sizes", "num_heads", "rank", "grafting_config"]
SIZES = pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 1500), marks=pytest.mark.slow)], ids=str
)


def words_of(dialect):
    """Whatever could be a key or a name there, so that damage reaches past the first check."""
    if dialect == "schuss":
        pages = "".join((ROOT / "docs" / page).read_text() for page in ("recipes.md", "schedules.md"))
        options = [key for rule in _engine.rule_names() for key in _engine.rule_defaults(rule)]
        return sorted({*re.findall(r"`(\w+)`", pages), *options, *UNLISTED, *_engine.engine_defaults()})
    stem = "_" + dialect.replace("-", "_")
    files = [Path(schuss.__file__).parent / "dialects" / f"{stem}{end}.py" for end in ("", "_schedules")]
    return sorted(set(re.findall(r'"([\w.-]+)"', "".join(f.read_text() for f in files if f.exists()))))


def trains(source):
    """False if it is refused. Some recipes show their fault only beside a model."""
    try:
        recipe, message = schuss.load_recipe(source), None
    except ValueError as error:
        message = str(error)
    if message is not None:
        assert not isinstance(source, Path) or message.startswith(str(source))
        return False
    assert repr(schuss.load_recipe(recipe.to_dict())) == repr(recipe)
    model = small_model()
    try:
        assert not recipe.lr_at(5, tokens_per_step=8) < 0
    except ValueError:
        assert recipe.to_dict().get("lr") is None
    try:
        json.dumps(schuss.plan(model, recipe).to_dict())
        opt = schuss.build(model, recipe)
        opt.train()
        set_gradients(model.parameters(), 0)
        advance(opt, tokens=8)
    except ValueError:
        return False
    opt.load_state_dict(opt.state_dict())
    return True


def outcomes(damaged, seeds):
    warnings.simplefilter("ignore")
    found = set()
    for seed in seeds:
        source = damaged(random.Random(seed))
        try:
            found.add(trains(source))
        except Exception as error:
            shown = source.read_bytes() if isinstance(source, Path) else source
            raise AssertionError(f"seed {seed}: {shown!a}") from error
    return found


def damaged_config(dialect, folder):
    text, words, path = SAMPLES[dialect].read_text(), words_of(dialect), folder / SAMPLES[dialect].name
    clean = text.replace("\\", "").split()[4:] if dialect == "megatron" else parsed(dialect)

    def damaged(rng):
        config, typed = copy.deepcopy(clean), text
        for _ in range(rng.choice([1, 1, 2, 4])):
            mutate(config, rng, words)
            typed = mutate_text(typed, rng)
        form = rng.choice([None, None, json.dumps(config), typed])
        if form is None:
            return config
        path.write_text(form)
        return path

    return damaged


def damaged_recipe():
    words = words_of("schuss")

    def damaged(rng):
        rule = rng.choice(_engine.rule_names())
        recipe = {"rule": rule, **_engine.rule_defaults(rule), "schedule": rng.choice(SCHEDULES)}
        entries = [{"ndim": 1, "rule": "adamw"}, *ENTRIES[: rng.randrange(4)]]
        rank = {"rank": 2} if _engine.is_option(rule, "rank") else {}
        recipe = copy.deepcopy({**recipe, **rank, "groups": entries})
        for _ in range(rng.choice([1, 1, 2, 4])):
            mutate(recipe, rng, words, [*SCHEDULES, *_engine.rule_names()])
        return recipe

    return damaged


@SIZES
@pytest.mark.parametrize("dialect", SAMPLES)
def test_a_damaged_config_trains_or_gets_a_message(dialect, seeds, tmp_path):
    assert capped(outcomes, damaged_config(dialect, tmp_path), seeds) == {True, False}


@SIZES
def test_a_damaged_recipe_of_any_rule_trains_or_gets_a_message(seeds):
    assert capped(outcomes, damaged_recipe(), range(8 * seeds.start, 8 * seeds.stop)) == {True, False}


def odd_options(rule):
    for key in [*_engine.rule_defaults(rule.name), *UNLISTED]:
        for value in ODD_VALUES if _engine.is_option(rule.name, key) else ():
            yield {key: value}


def steps_or_refuses(rule, options):
    try:
        opt = rule.make(parameters(shapes=[(6, 4), (4, 6)]), **options)
    except ValueError:
        return False
    try:
        run(opt, range(3))
    except ValueError:
        assert not opt.state
        return False
    return True


@pytest.mark.slow
@every_subject
def test_each_odd_value_of_each_option_trains_or_gets_a_message(rule):
    def try_all():
        warnings.simplefilter("ignore")
        return {steps_or_refuses(rule, options) for options in odd_options(rule)}

    assert capped(try_all) == {True, False}
