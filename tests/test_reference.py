"""docs/reference.md lists all that is public and nothing else, and the manual's links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest
import torch

import schuss
from schuss import _engine

ROOT = Path(__file__).parents[1]
SURFACE = (ROOT / "tests" / "released" / "surface.txt").read_text("utf-8")
REFERENCE = (ROOT / "docs" / "reference.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", REFERENCE, re.MULTILINE))
ENGINE_OPTIONS = dict(re.findall(r"^option (\w+) = (.*)", SURFACE, re.MULTILINE))
UNKNOWN = "?" * 30  # No key is near enough to be suggested in its place.


def code(text):
    return set(re.findall(r"`([^`]+)`", text))


def rows(*sections):
    """The cells of each row in the sections' tables, without the headings."""
    lines = re.findall(r"^\|(.*)\|\n(?!\|-)", "".join(SECTIONS[name] for name in sections), re.MULTILINE)
    return [line.split("|") for line in lines if not line.startswith("-")]


def listed(section):
    return {name for row in rows(section) for name in code(row[0])}


def test_each_rule_and_class_has_a_row_with_its_options():
    shared = {"self", "params", *ENGINE_OPTIONS, *code(re.sub(r"\|.*", "", SECTIONS["Optimizers"]))}
    rules = {name: code(row[2]) for row in rows("Optimizers") for name in code(row[1])}
    assert rules.keys() == set(re.findall(r"^rule (\S+):", SURFACE, re.MULTILINE))
    every_option = set().union(*rules.values(), *map(_engine.rule_defaults, rules))
    for rule, options in rules.items():
        assert {key for key in every_option if _engine.is_option(rule, key)} - shared <= options, rule

    classes = {name: code(row[2]) for row in rows("Optimizers") for name in code(row[0])}
    for name, options in classes.items():
        (arguments,) = re.findall(rf"^{name}\.__init__(\(.*\))$", SURFACE, re.MULTILINE)
        parsed = ast.parse(f"def f{arguments}: ...").body[0].args
        assert {argument.arg for argument in parsed.args + parsed.kwonlyargs} - shared <= options, name


def test_every_python_name_is_there_with_its_signature():
    lines = re.findall(r"^schuss\..*", SURFACE, re.MULTILINE)
    lines = {re.sub(r"\.__init__|(?<=\()self(, )?", "", line).replace(": ", ".") for line in lines}
    classes = listed("Optimizers")
    lines = {line for line in lines if re.match(r"schuss\.\w+", line)[0] not in classes}

    methods = {f"schuss.Optimizer.{name}" for name in listed("Methods")}
    assert methods == {line for line in lines if line.startswith("schuss.Optimizer.")}
    names = (listed("Functions") | listed("Trainers")) - {"schuss.__version__"}
    for name in names:
        assert any(line.startswith(name) for line in lines), f"{name} is not public"

    # A member stands in the row of its class, with or without its arguments.
    members = {
        f"{owner}.{member}"
        for row in rows("Functions", "Trainers")
        for name in code(row[0])
        for owner in (name, name.partition("(")[0])
        for member in code(row[1])
    }
    missing = lines - methods - names - members - code(SECTIONS["Optimizers"])
    assert not {line for line in missing if line.rpartition("(")[0] not in members}


def test_every_engine_option_is_there_with_its_default():
    assert {code(row[0]).pop(): code(row[1]).pop() for row in rows("Engine options")} == ENGINE_OPTIONS


def test_every_command_is_there_with_its_flags():
    commands = {re.search(r"schuss (\w+)", row[0])[1]: code(row[2]) for row in rows("Commands")}
    released = re.findall(r"^\$ schuss (\w+)(.*)", SURFACE, re.MULTILINE)
    assert commands == {name: set(re.findall(r"--[\w-]+", flags)) for name, flags in released}


def test_every_header_is_there_with_its_types_and_functions():
    headers = {code(row[0]).pop(): code(row[1] + row[2]) for row in rows("C++")}
    assert headers.keys() == set(re.findall(r"^(\w+\.h):", SURFACE, re.MULTILINE))
    # What is declared outside any class starts a line.
    declared = re.compile(r"^(?:enum )?(?:class|struct) (\w+) |^using (\w+)|^\w[^(\n]* (\w+)\(", re.MULTILINE)
    for header, names in headers.items():
        text = (ROOT / "include" / "schuss" / header).read_text("utf-8")
        assert names == set(map("".join, declared.findall(text))), header


def choices(recipe):
    """What the error for an unknown word offers in its place."""
    with pytest.raises(ValueError, match="Choose from") as error:
        schuss.Recipe(recipe)
    return set(re.search(r"Choose from: (.*)\.$", str(error.value))[1].split(", "))


def test_every_recipe_key_is_there():
    keys = choices({UNKNOWN: 1}) | choices({"groups": [{UNKNOWN: 1}]}) | {"total_steps", "warmup_steps"}
    options = {key for key in keys for rule in _engine.rule_names() if _engine.is_option(rule, key)}
    assert keys - options <= listed("Recipe keys") <= keys
    assert choices({"groups": [{"role": UNKNOWN}]}) <= code(SECTIONS["Recipe keys"])
    assert choices({"loss_scale": {UNKNOWN: 1}}) <= code(SECTIONS["Engine options"])


def test_every_schedule_key_is_there():
    named = [{key: name} for key in ("name", "shape") for name in choices({"schedule": {key: UNKNOWN}})]
    assert {name for form in named for name in form.values()} <= code(SECTIONS["Schedule keys"])
    combined = [{key: [1, 1]} for key in ("sequence", "compose", "max", "product", "sum")]
    keys = set().union(*(choices({"schedule": {**form, UNKNOWN: 1}}) for form in named + combined))
    assert listed("Schedule keys") == keys


def test_every_metric_is_there():
    weights = [torch.ones(2, requires_grad=True) for _ in range(3)]
    groups = [
        {"params": [(f"NAME{rule}", weight)], "rule": rule}
        for weight, rule in zip(weights, ("lion", "prodigy", "adamw"), strict=True)
    ]
    optimizer = schuss.Optimizer(groups, metrics_every=1, max_grad_norm_ratio=2.0, loss_scale=2.0)
    optimizer.scale(sum(weights).sum()).backward()
    optimizer.step()
    keys = {re.sub(r"NAME[a-z]*", "NAME", key) for key in optimizer.metrics()}
    keys = {re.sub(r"^(?!update/)\w+(?=/NAME\.)", "KIND", re.sub(r"/\d$", "/GROUP", key)) for key in keys}
    assert listed("Metrics") == keys


def test_every_environment_variable_is_there():
    sources = "".join(file.read_text("utf-8") for file in (ROOT / "src").rglob("*.cpp"))
    assert listed("Environment variables") == set(re.findall(r'"(SCHUSS_\w+|CXX)"', sources))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_links_every_page():
    readme, pages = ROOT / "README.md", set(ROOT.glob("docs/*.md"))
    broken = []
    for page in (readme, *pages):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / (path or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert {ROOT / path for path in re.findall(r"\((docs/[\w-]+\.md)", prose(readme))} == pages
