"""Our own settings: their precedence, the errors for bad values, their page, and the system's time zone."""

import json
import os
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

import pyrage
import pytest
from click.testing import CliRunner

from coordinator.cli.program import main
from coordinator.config.reference import with_table
from coordinator.config.settings import load, misspelled_variables
from coordinator.config.timezone import system_zone
from coordinator.config.yamlfile import load_yaml
from coordinator.core.errors import UsageError

SECRET = "hunter2"


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return str(tmp_path / "config.yaml")

    return write


def test_a_flag_beats_a_variable_which_beats_the_file(file):
    path = file("node-name: file\netcd-snapshot-name: file\netcd-s3-bucket: file")
    variables = {"COORDINATOR_NODE_NAME": "var", "COORDINATOR_ETCD_SNAPSHOT_NAME": "var"}
    settings = load({"node-name": "flag"}, variables | {"COORDINATOR_CONFIG": path}).settings
    assert (settings.node, settings.etcd_snapshot_name, settings.etcd_s3_bucket) == ("flag", "var", "file")


def test_a_secret_replaces_its_file_from_below(file):
    settings = load({}, {"COORDINATOR_API_TOKEN": SECRET}, file("api-token-file: /nowhere")).settings
    assert settings.secret("api-token") == SECRET
    assert SECRET not in repr(settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_stay_as_typed_in_a_file_from_windows(file, encoding):
    lines = ["etcd-snapshot-schedule-cron: off", "catalog: off", "etcd-s3-bucket: b", "etcd-s3-folder: 010"]
    settings = load({}, {}, file("\r\n".join(lines), encoding)).settings
    assert (settings.schedule, settings.catalog, settings.etcd_s3_folder) == (None, "off", "010")


@pytest.mark.parametrize(
    "text",
    [
        '{\n\t"a": [1, true],\n\t"b": "c"\n}',
        "---\na: [1, true]\nb: c\n---\n",
        "a:\t[1, true]\nb: c\n---\nb: d",
    ],
)
def test_a_file_for_kubernetes_may_have_tabs_and_further_documents(text):
    assert load_yaml(text.encode()) == {"a": [1, True], "b": "c"}


def test_help_lists_the_settings_that_a_first_revert_needs_with_its_options():
    options, settings = CliRunner().invoke(main, ["revert", "--help"]).output.split("\nSettings:\n")
    for flag in ("  --kubeconfig ", "  --encryption-config ", "  --identity-file "):
        assert (flag in options, flag in settings) == (True, False)


def test_the_state_directory_is_beside_the_snapshots():
    settings = load({"distribution": "RKE2"}, {}).settings
    assert settings.state_directory == Path("/var/lib/rancher/rke2/server/db/.coordinator")


def test_s3_settings_may_stay_while_s3_is_turned_off():
    assert not load({"etcd-s3": "false", "etcd-s3-folder": "prod"}, {}).settings.uses_s3


def test_a_misspelled_variable_is_noticed_but_not_those_of_a_kubernetes_service():
    names = ("COORDINATOR_ETCD_S3_BUKET", "COORDINATOR_PORT", "COORDINATOR_SERVICE_HOST", "COORDINATOR_TOKEN")
    found = misspelled_variables(dict.fromkeys(names, "x"))
    assert found == {"COORDINATOR_ETCD_S3_BUKET": "COORDINATOR_ETCD_S3_BUCKET"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("etcd_s3_bucket: b", "did you mean etcd-s3-bucket?"),
        (f"api-token:{SECRET}", "space after each colon"),
        (f"node-name: a\napi-token: @{SECRET}", "line 2"),
        (f"api-token: {SECRET}\napi-token: b", "set twice"),
        (f"api-token: [{SECRET}]", "one value"),
        (f'api-token: "{SECRET}\\nx"', "one line"),
        (f"api-token: {SECRET}\napi-token-file: f", "keep one"),
        (f"api-url: http://me:{SECRET}@127.0.0.1:1", "no user name"),
        (f"etcd-s3-endpoint: http://me:{SECRET}@127.0.0.1:1", "host[:port]"),
        (f"etcd-s3-proxy: me:{SECRET}@127.0.0.1:1", "expected a URL"),
        (f"etcd-s3-secret-key: {SECRET}", "set etcd-s3-bucket"),
        ("etcd-s3-endpoint: 127.0.0.1:1\netcd-s3-bucket:", "set etcd-s3-bucket"),
        ("etcd-s3: true", "set etcd-s3-bucket"),
        ("etcd-snapshot-compress: maybe", "true or false"),
        ("etcd-snapshot-name: a/b", "slash"),
        ("shutdown-grace: soon", "shutdown-grace"),
        ("api-listen: 9579", "host:port"),
        ("api-tls-cert: c", "api-tls-key"),
        ("etcd-snapshot-dir: /a\nstate-dir: /a/b", "inside"),
    ],
)
def test_a_bad_setting_is_one_line_without_secrets_and_exit_code_2(file, tmp_path, text, cause):
    environment = {"COORDINATOR_DATA_DIR": os.fspath(tmp_path)}
    result = CliRunner().invoke(main, ["ls", "--config", file(text)], env=environment)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in line
    assert SECRET not in line


def test_the_settings_page_is_current():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text("utf-8")
    assert page == with_table(page), "run 'make docs'"


def winter_and_summer(zone):
    return [datetime(2025, month, 1, tzinfo=zone).strftime("%z") for month in (1, 7)]


@pytest.fixture
def localtime(tmp_path):
    target = tmp_path / "zoneinfo/America/New_York"
    target.parent.mkdir(parents=True)
    target.write_bytes((files("tzdata") / "zoneinfo/America/New_York").read_bytes())
    (tmp_path / "localtime").symlink_to(target)
    return tmp_path / "localtime"


@pytest.mark.parametrize("value", ["Europe/Berlin", ":Europe/Berlin", "CET-1CEST,M3.5.0,M10.5.0/3"])
def test_the_variable_wins_and_keeps_daylight_saving(monkeypatch, localtime, value):
    monkeypatch.setenv("TZ", value)
    zone = system_zone(localtime)
    assert (str(zone), winter_and_summer(zone)) == (value.lstrip(":"), ["+0100", "+0200"])


def test_the_file_gives_rules_and_name(monkeypatch, localtime):
    monkeypatch.delenv("TZ", raising=False)
    zone = system_zone(localtime)
    assert (str(zone), winter_and_summer(zone)) == ("America/New_York", ["-0500", "-0400"])
    monkeypatch.setenv("TZ", f":{localtime}")
    assert str(system_zone()) == "America/New_York"


def test_no_file_or_an_empty_variable_means_utc(monkeypatch, localtime):
    monkeypatch.delenv("TZ", raising=False)
    assert system_zone(localtime.with_name("absent")) is UTC
    monkeypatch.setenv("TZ", "")
    assert system_zone(localtime) is UTC


@pytest.mark.parametrize("value", ["Mars", "Europe", "CET-1CEST,nonsense", "{}/absent", "{}/text"])
def test_an_unknown_zone_is_refused(monkeypatch, tmp_path, value):
    (tmp_path / "text").write_text("Europe/Berlin\n")
    monkeypatch.setenv("TZ", value.format(tmp_path))
    with pytest.raises(UsageError, match="set TZ to a name"):
        system_zone()


def test_recovery_kit_to_takes_public_keys_needs_no_bucket_and_never_shows_a_private_key():
    keys = [pyrage.x25519.Identity.generate() for _ in range(2)]
    public = ",".join(str(key.to_public()) for key in keys)
    shown = CliRunner().invoke(main, ["config", "--recovery-kit-to", public, "-o", "json"])
    assert json.loads(shown.stdout)["recovery-kit-to"]["value"] == public.split(",")
    for value, cause in ((str(keys[0]), "this is a private key"), ("none", "expected public keys")):
        with pytest.raises(UsageError, match=f"--recovery-kit-to: {cause}") as refused:
            load({"recovery-kit-to": value}, {})
        assert str(keys[0]) not in str(refused.value)


@pytest.mark.parametrize("name", ["notify-url", "heartbeat-url", "token", "api-token", "etcd-s3-secret-key"])
@pytest.mark.parametrize("value", [f"json://127.0.0.1:1/{SECRET}", f"K10{'a' * 64}::server:{SECRET}"])
def test_a_secret_in_the_place_of_its_file_is_refused_and_not_repeated(name, value):
    done = CliRunner().invoke(main, ["config", "--cluster-config=off", f"--{name}-file", value])
    assert done.exit_code == 2
    assert f"--{name}-file: expected the path of a file" in done.output
    assert SECRET not in done.output


@pytest.mark.parametrize("name", ["defrag-threshold", "disk-reserve"])
def test_a_percentage_may_have_its_sign(name):
    for text in ("15", "15%", "15 %"):
        assert getattr(load({name: text}, {}).settings, name.replace("-", "_")) == 15
    for text, said in (("1GiB", "like 25 or 25%"), ("2.5%", "whole number"), ("100%", "less than")):
        with pytest.raises(UsageError, match=said):
            load({name: text}, {})
