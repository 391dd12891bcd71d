"""docs/architecture.md names real files, its map agrees with the contract, and its example runs."""

import re
import tomllib
from pathlib import Path

from coordinator.rig.instance import write_config

ROOT = Path(__file__).parents[1]
TOPS = (ROOT, ROOT / "coordinator")
PAGE = (ROOT / "docs/architecture.md").read_text()
MAP = re.findall(r"^\| (\d+) \| `(\w+)` \|.*`(\S+\.py)` \|$", PAGE, re.MULTILINE)


def test_every_file_that_it_names_exists():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", re.sub(r"(?m)^\| \d+ .*", "", PAGE))
    paths += [f"{package}/{start}" for _, package, start in MAP]
    assert paths and not [path for path in paths if not any((top / path).is_file() for top in TOPS)]


def test_its_rows_are_the_layers_of_the_contract():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = enumerate(contracts[0]["layers"], 1)
    assert [row[:2] for row in MAP] == [(str(n), name) for n, layer in layers for name in layer.split(" | ")]


async def test_its_python_example_saves_and_holds(rig, tmp_path):
    exec(PAGE.split("```python")[1].split("```")[0], example := {})
    report = await example["save_and_hold"](str(write_config(tmp_path / "config.yaml", rig.settings())))
    assert [copy.action for copy in report.copies] == ["held", "held"]
