"""The commands, flags, settings, Python names, alerts and chart values of the release still exist."""

import functools
import importlib
import importlib.util
import json
import tomllib
from dataclasses import replace

import click
import pytest
import yaml

from coordinator.cli.program import main
from coordinator.config.settings import load
from coordinator.core.errors import UsageError
from coordinator.rig.instance import write_config
from coordinator.rig.process import RigError, run
from tests.deploy.chart import render
from tests.released.describe import flags_of, signature_of
from tests.released.facts import assert_kept, json_shape, json_values, refused_calls, schema_shape
from tests.released.versions import COMMIT, PRESENT, ROOT, released

pytestmark = pytest.mark.released

CHART = "deploy/helm/etcd-snapshot-coordinator"


def command_named(name):
    command = main.get_command(click.Context(main), name)
    assert command, f"the command {name} is gone"
    return command


@functools.cache
def default_settings(version):
    return json.loads(version.python("-m", "coordinator", "config", "-o", "json").stdout)


def test_the_old_process_runs_the_released_commit_and_refuses_other_code(old, tmp_path):
    script = tmp_path / "loaded.py"
    script.write_text("import coordinator.service.core as core; print(open(core.__file__).read(), end='')")
    committed = run(["git", "-C", ROOT, "show", f"{COMMIT}:coordinator/service/core.py"]).stdout
    assert old.python(script).stdout == committed
    with pytest.raises(RigError, match="should run the code in"):
        replace(old, root=tmp_path, packages=(ROOT,)).python(script)


def test_a_clone_without_the_released_commit_is_told_what_to_do(tmp_path):
    run(["git", "init", tmp_path])
    with pytest.raises(RigError, match="git fetch --unshallow"):
        released(tmp_path)


def test_every_command_takes_its_flags(offered):
    assert_kept(offered["program"], flags_of(main))
    assert_kept(
        (f"{name} {fact}" for name, facts in offered["commands"].items() for fact in facts),
        (f"{name} {fact}" for name in offered["commands"] for fact in flags_of(command_named(name))),
    )


def test_the_spellings_of_k3s_mean_the_same(offered):
    def parsed(name, *args):
        return command_named(name).make_context(name, list(args), resilient_parsing=True).params

    assert offered["command_aliases"] and offered["flag_aliases"]
    for alias, name in offered["command_aliases"].items():
        assert command_named(alias) is command_named(name)
    for name, facts in offered["commands"].items():
        bare = parsed(name)
        for alias, flag in offered["flag_aliases"].items():
            if f"{flag} takes a value" in facts:
                assert parsed(name, alias, "true") == parsed(name, flag, "true") != bare, f"{name} {alias}"


def test_every_setting_keeps_its_name_and_default(old):
    assert_kept(json_values(default_settings(old)), json_values(default_settings(PRESENT)))


def test_every_setting_is_read_from_its_variable_and_its_key(old, tmp_path):
    def outcome(flags=None, variables=None, file=None):
        """The settings, or None if the value does not fit."""
        try:
            return load(
                {"cluster-config": "off"} | (flags or {}), variables or {}, file
            ).settings.model_dump()
        except UsageError:
            return None

    names = sorted(default_settings(old).keys() - {"cluster-config"})
    for name in names:
        by_flag = outcome({name: "x=y"})
        assert by_flag != outcome(), name
        assert outcome(variables={f"COORDINATOR_{name.upper().replace('-', '_')}": "x=y"}) == by_flag, name
        assert outcome(file=str(write_config(tmp_path / "config.yaml", {name: "x=y"}))) == by_flag, name


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_python_names_can_be_imported_and_called_as_before(offered):
    breaks, signatures = [], 0
    for module, names in offered["python"].items():
        try:
            imported = importlib.import_module(module)
        except ImportError as error:
            breaks.append(f"{module}: {error}")
            continue
        for name, signature in names.items():
            try:
                found = functools.reduce(getattr, name.split("."), imported)
            except AttributeError:
                if not _is_field(imported, name):
                    breaks.append(f"{module}.{name} is gone")
                continue
            if signature:
                signatures += 1
                breaks += [f"{module}.{name}: {why}" for why in refused_calls(signature, signature_of(found))]
    assert signatures and not breaks, "\n".join(breaks)


def _is_field(module, name):
    """Whether a property has become a field, which a class need not have as an attribute."""
    owner, _, member = name.partition(".")
    return member in getattr(getattr(module, owner, None), "__annotations__", ())


def test_every_entry_point_still_runs(old, offered):
    scripts = (tomllib.loads((v.root / "pyproject.toml").read_text())["project"] for v in (old, PRESENT))
    assert_kept(*([*project["scripts"], *project["optional-dependencies"]] for project in scripts))
    assert "coordinator" in offered["entry_points"]
    for module in offered["entry_points"]:
        # Each complains when it gets no arguments and no input. A module that is no program does not.
        done = PRESENT.python("-m", module, check=False)
        assert done.returncode and "ImportError" not in done.stderr, f"python -m {module}: {done.stderr}"
        assert done.returncode == old.python("-m", module, check=False).returncode, module


def test_every_alert_keeps_its_name(old):
    def alerts(version):
        groups = yaml.safe_load((version.root / "deploy/monitoring/alerts.yaml").read_text())["groups"]
        return [rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule]

    assert_kept(alerts(old), alerts(PRESENT))


def test_the_chart_takes_every_value(old):
    def values(version):
        return yaml.safe_load((version.root / CHART / "values.yaml").read_text())

    def allowed(version):
        schema = json.loads((version.root / CHART / "values.schema.json").read_text())
        return schema_shape(schema, schema, is_input=True)

    assert_kept(json_shape(values(old)), json_shape(values(PRESENT)))
    assert_kept(allowed(old), allowed(PRESENT))
    assert "DaemonSet" in {item["kind"] for item in render(**values(old))}
