"""A store's name is its identity. Only config, the catalog and the backends may decide anything by it."""

import ast
from pathlib import Path

import pytest

import coordinator

SOURCE = Path(coordinator.__file__).parent
MAY_DECIDE = {"config", "catalog", "backends", "rig"}  # The rig uses the product as a user does.
NOT_DECISIONS = {"Subject", "configmap_key"}  # A heading in the output of `check`, and k3s's format of a key.


def uses_of_names(source):
    """Return the lines that hold a store's name as a string, or that compare with its constant."""
    nodes = list(ast.walk(ast.parse(source)))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    harmless = {arg for call in calls if ast.unparse(call.func) in NOT_DECISIONS for arg in call.args}
    strings = [n for n in nodes if isinstance(n, ast.Constant) and n.value in ("local", "s3")]
    inside = (part for n in nodes if isinstance(n, ast.Compare | ast.Subscript) for part in ast.walk(n))
    constants = [part for part in inside if isinstance(part, ast.Name) and part.id in ("LOCAL", "S3")]
    return [node.lineno for node in strings + constants if node not in harmless]


@pytest.mark.parametrize("source", ['copy.store == "s3"', 'stores.get("local")', "stores[LOCAL.name]"])
def test_a_decision_by_name_is_noticed(source):
    assert uses_of_names(source) == [1]


def test_no_other_package_decides_by_a_name():
    files = [path for path in SOURCE.rglob("*.py") if path.relative_to(SOURCE).parts[0] not in MAY_DECIDE]
    assert files and not [f"{path}:{line}" for path in files for line in uses_of_names(path.read_text())]
