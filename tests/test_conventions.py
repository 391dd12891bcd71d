"""The source keeps the project's conventions.

Every module, public class and package says what it is. Few packages decide anything by a store's name.
docs/architecture.md names real files, its map agrees with the contract, and its example runs.
"""

import ast
import re
import tomllib
from pathlib import Path

import pytest

from coordinator.rig.instance import write_config

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "coordinator"
MAY_DECIDE = {"config", "catalog", "backends", "rig"}  # The rig uses the product as a user does.
NOT_DECISIONS = {"Subject", "configmap_key"}  # A heading in the output of `check`, and k3s's format of a key.
TOPS = (ROOT, SOURCE)
PAGE = (ROOT / "docs/architecture.md").read_text()
MAP = re.findall(r"^\| (\d+) \| `(\w+)` \|.*`(\S+\.py)` \|$", PAGE, re.MULTILINE)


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


def uses_of_names(module):
    """Return the lines that hold a store's name as a string, or that compare with its constant."""
    nodes = list(ast.walk(module))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    harmless = {arg for call in calls if ast.unparse(call.func) in NOT_DECISIONS for arg in call.args}
    strings = [n for n in nodes if isinstance(n, ast.Constant) and n.value in ("local", "s3")]
    inside = (part for n in nodes if isinstance(n, ast.Compare | ast.Subscript) for part in ast.walk(n))
    constants = [part for part in inside if isinstance(part, ast.Name) and part.id in ("LOCAL", "S3")]
    return [node.lineno for node in strings + constants if node not in harmless]


@pytest.mark.parametrize("source", ['copy.store == "s3"', 'stores.get("local")', "stores[LOCAL.name]"])
def test_a_decision_by_name_is_noticed(source):
    assert uses_of_names(ast.parse(source)) == [1]


def test_no_other_package_decides_by_a_name(modules):
    """A store's name is its identity. Only config, the catalog and the backends may decide anything by it."""
    files = [path for path in modules if path.parts[0] not in MAY_DECIDE]
    assert files and not [f"{path}:{line}" for path in files for line in uses_of_names(modules[path])]


def test_every_file_that_the_architecture_page_names_exists():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", re.sub(r"(?m)^\| \d+ .*", "", PAGE))
    paths += [f"{package}/{start}" for _, package, start in MAP]
    assert paths and not [path for path in paths if not any((top / path).is_file() for top in TOPS)]


def test_the_architecture_pages_rows_are_the_layers_of_the_contract():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = enumerate(contracts[0]["layers"], 1)
    assert [row[:2] for row in MAP] == [(str(n), name) for n, layer in layers for name in layer.split(" | ")]


async def test_the_architecture_pages_python_example_saves_and_holds(rig, tmp_path):
    exec(PAGE.split("```python")[1].split("```")[0], example := {})
    report = await example["save_and_hold"](str(write_config(tmp_path / "config.yaml", rig.settings())))
    assert [copy.action for copy in report.copies] == ["held", "held"]
