"""The source keeps to the table of folders in docs/architecture.md, and the engine's stub to the engine."""

import ast
import graphlib
import re
from pathlib import Path

from schuss import _engine

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python" / "schuss"
# In nanobind's signatures: the place of a default value, and an array's type.
NOT_PYTHON = re.compile(r"\\=?\d+|ndarray\[.*?\]")


def allowed_folders():
    """Each C++ folder of the table, with itself and all that it uses, directly or not."""
    allowed = {}
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    for folders, uses in re.findall(
        r"^\| (`(?:include|src|bindings).*?) \|.*\| (.*) \|$", table, re.MULTILINE
    ):
        used = re.findall(r"`(\w+)`", uses)
        assert allowed.keys() >= set(used), f"{folders} uses a folder that is not above it in the table"
        for folder in re.findall(r"`(?:src/)?(\w+)[^`]*`", folders):
            allowed[folder] = {folder}.union(*(allowed[name] for name in used))
    return allowed


def test_a_folder_includes_only_what_the_table_lets_it_use():
    allowed = allowed_folders()
    for folder in (ROOT / "include", *(ROOT / "src").iterdir(), ROOT / "bindings"):
        assert folder.name in allowed, f"the table has no row for {folder.name}"
        for file in (*folder.rglob("*.h"), *folder.rglob("*.cpp")):
            included = re.findall(r'^#include "([^/"]+)/', file.read_text("utf-8"), re.MULTILINE)
            assert {"include" if name == "schuss" else name for name in included} <= allowed[folder.name], (
                file
            )


def names_imported(node):
    """All that running the code can import. An import for annotations alone does not count."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from names_imported(child)


def imports_by_module():
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in PACKAGE.rglob("*.py")
    }
    return {
        module: {
            name if name in files else name.rpartition(".")[0]
            for name in names_imported(ast.parse(file.read_bytes()))
        }
        & files.keys()
        for module, file in files.items()
    }


def test_imports_run_one_way():
    imports = imports_by_module()
    graphlib.TopologicalSorter(imports).prepare()  # Raises for a cycle, and names it.
    assert "schuss.dialects" in imports["schuss._plan"]
    for module, used in imports.items():
        if not module.startswith(("schuss.cli", "schuss.__main__")):
            assert not any(name.startswith("schuss.cli") for name in used), module
        if module.startswith("schuss.dialects"):
            assert all(name.startswith(("schuss.dialects", "schuss._recipe")) for name in used), module


def test_the_examples_import_only_public_names():
    for file in (PACKAGE.parents[1] / "examples").glob("*.py"):
        ours = [name for name in names_imported(ast.parse(file.read_bytes())) if name.startswith("schuss")]
        assert ours == ["schuss"], file


def outline(function):
    """How it can be called: with arguments by position, by name, left out, and in any number."""
    arguments = function.args
    unnamed = [argument for argument in arguments.posonlyargs if argument.arg != "self"]
    named = [argument.arg for argument in (*arguments.args, *arguments.kwonlyargs) if argument.arg != "self"]
    return len(unnamed), named, len(arguments.defaults), arguments.vararg is not None


def assert_declares(stub, bound):
    """mypy's stubtest cannot see into nanobind's functions, so this reads the signatures that they carry."""
    declared = {getattr(node, "name", None) or node.target.id: node for node in stub if is_declaration(node)}
    assert {name for name in vars(bound) if not name.startswith("_")} <= declared.keys()
    for name, node in declared.items():
        member = getattr(bound, name)
        if isinstance(node, ast.ClassDef):
            assert_declares(node.body, member)
        elif isinstance(node, ast.FunctionDef):
            signatures = (NOT_PYTHON.sub("...", found[0]) for found in member.__nb_signature__)
            assert outline(node) in [outline(ast.parse(f"{text}: ...").body[0]) for text in signatures], name


def is_declaration(node):
    return isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AnnAssign)


def test_the_stub_declares_the_engine_as_it_is():
    assert_declares(ast.parse((PACKAGE / "_engine.pyi").read_bytes()).body, _engine)
