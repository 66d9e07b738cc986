"""Everything that a program may rely on, against surface.txt.

A line there may be added, or widened so that every use of the old one still works, but never dropped.
"""

import ast
import inspect
import re
from pathlib import Path

import torch
import typer

import schuss
from schuss import _engine, dialects, hf
from schuss.cli import app

ROOT = Path(__file__).parents[2]
HOSTS = ("axolotl", "olmo_core", "torchtitan")  # Their modules cannot be imported here.
UNKNOWN = "?" * 30  # No word is near enough to be suggested in its place.


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def members(name, cls):
    """Those that it does not merely inherit."""
    for key in sorted({*vars(cls), *getattr(cls, "__dataclass_fields__", ())}):
        # torch gives a class its own wrapper of an inherited `step` once an optimizer of it is made.
        if key == "step" and inspect.unwrap(cls.step).__qualname__ != f"{cls.__qualname__}.step":
            continue
        if not key.startswith("_") or (key == "__init__" and not hasattr(cls, "__dataclass_fields__")):
            member = getattr(cls, key, None)
            yield f"{name}.{key}{signature(member) if inspect.isfunction(member) else ''}"


def python_lines():
    plan = schuss.plan([("weight", torch.zeros(2, requires_grad=True))])
    public = {f"schuss.{name}": getattr(schuss, name) for name in schuss.__all__}
    public |= {f"schuss.hf.{name}": getattr(hf, name) for name in hf.__all__}
    public |= {"schuss.plan()": type(plan), "schuss.plan().groups[]": type(plan.groups[0])}
    for name, thing in sorted(public.items()):
        yield from members(name, thing) if inspect.isclass(thing) else [name + signature(thing)]


def host_lines():
    for host in HOSTS:
        tree = ast.parse((ROOT / "python" / "schuss" / f"{host}.py").read_bytes())
        for node in tree.body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and not node.name.startswith("_"):
                yield f"schuss.{host}.{node.name}"
                classes = (own for own in ast.walk(node) if isinstance(own, ast.ClassDef))
                fields = (line for own in classes for line in own.body if isinstance(line, ast.AnnAssign))
                yield from (f"schuss.{host}.{node.name}: {field.target.id}" for field in fields)


def option_lines():
    for key, default in _engine.engine_defaults().items():
        yield f"option {key} = {default!r}"
    for rule in sorted(_engine.rule_names()):
        yield f"rule {rule}: " + ", ".join(f"{k}={v!r}" for k, v in _engine.rule_defaults(rule).items())


def choices(recipe):
    """What the error for an unknown word offers in its place, if anything."""
    try:
        schuss.Recipe(recipe)
    except ValueError as error:
        if offered := re.search(r"Choose from: (.*)\.$", str(error)):
            return set(offered[1].split(", "))
    return set()


def listing(what, words):
    assert words, what
    return f"{what}: {', '.join(sorted(words))}"


def recipe_lines():
    """The keys that have no default, and the words that a key takes."""
    every_option, stated = set(), set()
    for rule in sorted(_engine.rule_names()):
        options = {key for key in choices({"rule": rule, UNKNOWN: 1}) if _engine.is_option(rule, key)}
        if further := options - {*_engine.engine_defaults(), *_engine.rule_defaults(rule)}:
            yield listing(f"further options of {rule}", further)
        for key in sorted(options - {"fixed_fields"}):  # whose words are the options
            words = choices({"rule": rule, key: UNKNOWN})
            if words and (line := listing(f"words for {key}", words)) not in stated:
                stated.add(line)
                yield line
        every_option |= options
    yield listing("recipe keys", choices({"rule": "muon", UNKNOWN: 1}) - every_option)
    yield listing("entry keys", choices({"groups": [{UNKNOWN: 1}]}) - every_option)
    yield listing("words for role", choices({"groups": [{"role": UNKNOWN}]}))
    yield listing("loss_scale keys", choices({"loss_scale": {UNKNOWN: 1}}))
    yield listing("words for loss_scale's style", choices({"loss_scale": {"style": UNKNOWN}}))


def schedule_lines():
    for key in ("name", "shape"):
        for word in sorted(choices({"schedule": {key: UNKNOWN}})):
            yield listing(f"schedule keys with {key}={word}", choices({"schedule": {key: word, UNKNOWN: 1}}))
    for key in ("sequence", "compose", "max", "product", "sum"):
        yield listing(f"schedule keys with {key}", choices({"schedule": {key: [1, 1], UNKNOWN: 1}}))


def name_lines():
    import timm.optim

    import schuss.timm  # noqa: F401

    yield listing("dialects", dialects._TRANSLATORS)
    yield listing("optimizers in timm", timm.optim.list_optimizers("schuss-*"))
    sources = "".join(file.read_text("utf-8") for file in (ROOT / "src").rglob("*.cpp"))
    yield listing("environment variables", set(re.findall(r'"(SCHUSS_\w+|CXX)"', sources)))


def command_lines():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"$ schuss {name} " + " ".join("|".join(p.opts) for p in command.params)


def header_lines():
    for header in sorted((ROOT / "include" / "schuss").glob("*.h")):
        code = re.sub(r"//.*|^#.*", "", header.read_text("utf-8"), flags=re.MULTILINE)
        code = re.sub(r"^ private:.*?^(?=};)|^namespace.*?\n", "", code, flags=re.MULTILINE | re.DOTALL)
        for declaration in re.split(r"(?<=[;{}:]) *\n", code):
            if re.search(r"\w", declaration) and declaration.strip() != "public:":
                yield f"{header.name}: {' '.join(declaration.split())}"


def surface():
    parts = python_lines, host_lines, option_lines, recipe_lines, schedule_lines, name_lines, command_lines
    return [line.rstrip() for lines in (*parts, header_lines) for line in lines()]


def test_the_public_surface_is_what_was_released():
    assert surface() == Path(__file__).with_name("surface.txt").read_text("utf-8").splitlines()


def test_the_version_is_the_projects():
    assert f'\nversion = "{schuss.__version__}"\n' in (ROOT / "pyproject.toml").read_text("utf-8")


def test_every_other_module_is_private():
    names = {
        path.stem for path in (ROOT / "python" / "schuss").iterdir() if not path.name.startswith(("_", "."))
    }
    assert names == {"cli", "dialects", "hf", "py", "timm", *HOSTS}
