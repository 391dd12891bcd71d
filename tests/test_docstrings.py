"""Every module, public class and package of the source says what it is."""

import ast
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "coordinator"


@pytest.fixture(scope="module")
def modules():
    return {path.relative_to(SOURCE): ast.parse(path.read_bytes()) for path in sorted(SOURCE.rglob("*.py"))}


def test_every_module_has_a_docstring(modules):
    assert [str(path) for path, module in modules.items() if not ast.get_docstring(module)] == []


def test_every_public_class_has_a_docstring(modules):
    undocumented = [
        f"{path}: {node.name}"
        for path, module in modules.items()
        for node in ast.walk(module)
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_") and not ast.get_docstring(node)
    ]
    assert undocumented == []


def test_every_package_is_introduced_in_at_least_two_sentences(modules):
    def sentences(package):
        module = modules.get(package / "__init__.py")
        return len(re.findall(r"[.?!](?:\s|$)", (module and ast.get_docstring(module)) or ""))

    packages = sorted({path.parent for path in modules})
    assert [str(package) for package in packages if sentences(package) < 2] == []
