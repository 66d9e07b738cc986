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
from schuss import _engine, hf
from schuss.cli import app

ROOT = Path(__file__).parents[2]
HOSTS = ("axolotl", "olmo_core", "torchtitan")  # Their modules cannot be imported here.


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
    return [
        line.rstrip()
        for lines in (python_lines, host_lines, option_lines, command_lines, header_lines)
        for line in lines()
    ]


def test_the_public_surface_is_what_was_released():
    assert surface() == Path(__file__).with_name("surface.txt").read_text("utf-8").splitlines()


def test_the_version_is_the_projects():
    assert f'\nversion = "{schuss.__version__}"\n' in (ROOT / "pyproject.toml").read_text("utf-8")


def test_every_other_module_is_private():
    names = {
        path.stem for path in (ROOT / "python" / "schuss").iterdir() if not path.name.startswith(("_", "."))
    }
    assert names == {"cli", "dialects", "hf", "py", "timm", *HOSTS}
