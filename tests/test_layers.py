"""The rules of docs/architecture.md that the syntax tree shows."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "srmc"
MODULES = {path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
NAMEDTUPLE_METHODS = {"_replace", "_asdict", "_fields", "_make"}


@pytest.fixture(scope="module")
def layers():
    """In the order of the manual's table."""
    cells = re.findall(
        r"^\| (`[\w/.`, ]+`) \|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    return [name for cell in cells for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)]


def get_layer(path):
    return path.parts[0].removesuffix(".py")


def find_imports(node):
    """The dotted names that a module imports when it runs, in functions too."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from find_imports(child)


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in NAMEDTUPLE_METHODS


def test_the_manual_lists_every_package(layers):
    assert sorted(layers) == sorted({get_layer(path) for path in MODULES} - {"__init__", "__main__"})


def test_a_package_imports_only_from_those_above_it(layers):
    violations = [
        f"{path} imports {name}"
        for path, tree in MODULES.items()
        if get_layer(path) in layers[:-1]  # The last, the command, also imports the top-level package.
        for name in find_imports(tree)
        if name.split(".")[0] == "srmc"
        and name.removeprefix("srmc.").split(".")[0] not in layers[: layers.index(get_layer(path)) + 1]
    ]
    assert violations == []


def test_no_module_uses_a_private_name_of_another():
    violations = []
    for path, tree in MODULES.items():
        nodes = list(ast.walk(tree))
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        defined |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        defined |= {
            node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
        }
        used = {node.attr for node in attributes} - defined | {name.rpartition(".")[2] for name in find_imports(tree)}
        violations += [f"{path} uses {name}" for name in used if is_private(name)]
    assert violations == []


def test_no_field_is_annotated_as_any():
    violations = [
        f"{path}: {node.name}.{ast.unparse(field.target)}"
        for path, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        for field in node.body
        if isinstance(field, ast.AnnAssign) and ast.unparse(field.annotation) == "Any"
    ]
    assert violations == []


def test_no_comparison_has_an_unnamed_threshold():
    violations = [
        f"{path}:{node.lineno}"
        for path, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        for operand in (node.left, *node.comparators)
        if isinstance(operand, ast.Constant)
        and isinstance(operand.value, int | float)
        and operand.value not in (0, 1, 2)
    ]
    assert violations == []
