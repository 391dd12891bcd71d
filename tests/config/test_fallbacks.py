"""An unusable value in the server's configuration stops only the part that needs it."""

import json

import pytest

from coordinator.config.server.config_yaml import ALIASES, KEYS, REDACTED
from coordinator.config.server.settings import NodeArgs
from coordinator.config.settings import Sources, load
from coordinator.config.shown import shown_settings
from coordinator.core.errors import UsageError
from tests.support.hosts import write
from tests.support.restores import invoke

SECRET = "hunter2"
S3 = {"etcd-s3": True, "etcd-s3-bucket": "b", "etcd-s3-endpoint": "127.0.0.1:1"}
ODD_VALUES = (
    "-1",
    "0",
    "9" * 30,
    "a/../../b c",
    "a\0b",
    "a\nb",
    "x" * 5000,
    "/dev/zero",
    {"a": "b"},
    [["a"]],
)


def stopped(settings):
    return {problem.setting: problem.stops for problem in settings.problems}


@pytest.mark.parametrize("key", [*KEYS, *ALIASES])
def test_no_value_of_any_key_keeps_the_other_settings_from_loading(host, key):
    for value in ODD_VALUES:
        if key == "data-dir" and value == "a\0b":  # The server cannot start with it.
            continue
        write(host.config, S3 | {"etcd-disable-snapshots": True, key: value})
        loaded = load({}, {})
        loaded.settings.s3_options()
        json.dumps(shown_settings(loaded))
        for problem in loaded.settings.problems:
            assert str(host.config) in problem.origin or key == "data-dir"


@pytest.mark.parametrize("cron", [r"0 \*/6 \* \* \*", "'0 */6 * * *'"])
def test_a_schedule_that_the_installer_spoiled_is_off_and_the_remedy_has_the_right_one(host, cron):
    write(host.config, {"etcd-snapshot-schedule-cron": cron})
    settings = load({}, {}).settings
    assert (settings.schedule, stopped(settings)) == (None, {"etcd-snapshot-schedule-cron": "schedule"})
    assert "--etcd-snapshot-schedule-cron '0 */6 * * *'" in settings.problems[0].remedy
    ours = load({"etcd-snapshot-schedule-cron": "@daily"}, {}).settings
    assert (ours.schedule.text, ours.problems) == ("@daily", ())


@pytest.mark.parametrize(
    ("key", "kept"), [("etcd-snapshot-retention", (0, 0)), ("etcd-s3-retention", (5, 0))]
)
def test_an_unusable_retention_keeps_everything(host, key, kept):
    write(host.config, S3 | {key: "30d"})
    settings = load({}, {}).settings
    assert (settings.retention("local").rounds, settings.retention("s3").rounds) == kept
    assert stopped(settings) == {key: "retention"}


def test_an_unusable_retention_in_the_secret_keeps_everything(host):
    write(host.config, "etcd-s3: true\netcd-s3-config-secret: s")
    secret = {"etcd-s3-bucket": "b", "etcd-s3-retention": "30d"}
    settings = Sources({}, {}, s3_secret=secret).resolve().settings
    assert (settings.retention("s3").rounds, settings.problems[0].origin) == (0, "Secret kube-system/s")


@pytest.mark.parametrize(
    ("change", "blamed"),
    [
        ({"etcd-s3-proxy": f"socks5://me:{SECRET}@127.0.0.1:1"}, "etcd-s3-proxy"),
        ({"etcd-s3-endpoint": f"me:{SECRET}@127.0.0.1:1/bucket"}, "etcd-s3-endpoint"),
        ({"etcd-s3-bucket": "bucket/folder"}, "etcd-s3-bucket"),
        ({"etcd-s3-bucket": ""}, "etcd-s3-bucket"),
        ({"etcd-s3-folder": "../up"}, "etcd-s3-folder"),
        ({"etcd-s3-secret-key": SECRET}, "etcd-s3-access-key"),
        ({"etcd-s3-access-key": "a", "etcd-s3-secret-key": f"{SECRET}\nb"}, "etcd-s3-secret-key"),
        ({"etcd-s3-endpoint": "https://127.0.0.1:1", "etcd-s3-insecure": True}, "etcd-s3-insecure"),
        ({"etcd-s3-endpoint-ca": "/dev/zero"}, "etcd-s3-endpoint-ca"),
        ({"etcd-s3": "perhaps"}, "etcd-s3"),
    ],
)
def test_an_unusable_s3_value_stops_every_s3_request(host, change, blamed):
    write(host.config, S3 | change)
    settings = load({}, {}).settings
    refusal = settings.s3_options().unusable
    assert (settings.uses_s3, stopped(settings)) == (True, {blamed: "s3"})
    assert refusal.startswith(f"{blamed} from {host.config}") and SECRET not in refusal
    assert load({"etcd-s3": "false"}, {}).settings.problems == ()


def test_a_proxy_that_the_server_hides_does_not_become_a_direct_connection(host):
    write(host.config, S3)
    settings = Sources({}, {}, NodeArgs("n1", {"etcd-s3-proxy": REDACTED})).resolve().settings
    assert "hides it" in settings.s3_options().unusable


@pytest.mark.parametrize(
    ("key", "value", "used"),
    [
        ("etcd-s3-bucket-lookup-type", "virtual", "auto"),
        ("etcd-s3-timeout", "0", "5m"),
        ("etcd-snapshot-reconcile-interval", "-1s", "10m"),
        ("etcd-snapshot-name", "nightly/k3s", "coordinator"),
        ("etcd-arg", ["a=1", {"quota-backend-bytes": 1}], ["a=1"]),
    ],
)
def test_a_harmless_replacement_stops_nothing_and_shows_in_config(host, key, value, used):
    write(host.config, S3 | {"etcd-disable-snapshots": True, key: value})
    assert stopped(load({}, {}).settings) == {key: None}
    done = invoke("config", "-o", "json")
    shown = json.loads(done.stdout)[key]
    assert (shown["value"], shown["origin"]) == (used, f"in place of an unusable value from {host.config}")
    assert shown["problem"] in done.stderr


def test_an_encryption_configuration_that_is_out_of_reach_stops_nothing(host):
    write(host.config, {"kube-apiserver-arg": "encryption-provider-config=keys.yaml"})
    settings = load({}, {}).settings
    assert (settings.encryption_config, stopped(settings)) == (None, {"encryption-config": None})
    assert str(host.server / "keys.yaml") in settings.problems[0].cause


def test_values_that_go_understands_are_used(host):
    write(host.config, S3 | {"etcd-s3-folder": "old/../prod", "etcd-snapshot-retention": "0x10"})
    settings = load({}, {}).settings
    assert (settings.etcd_s3_folder, settings.etcd_snapshot_retention, settings.problems) == ("prod", 16, ())


def test_an_unusable_snapshot_directory_stops_deletes_but_not_a_listing(host):
    write(host.config, {"etcd-snapshot-dir": {"path": "/d"}})
    assert "etcd-snapshot-dir from" in invoke("delete", "on-demand-n1-1700000000", code=2).stderr
    invoke("ls")


@pytest.mark.parametrize(
    "ours",
    [
        {"etcd-snapshot-schedule-cron": r"0 \*/6 \* \* \*"},
        {"etcd-s3-proxy": "socks5://127.0.0.1:1"},
        {"etcd-snapshot-retention": "30d"},
    ],
)
def test_the_same_value_in_our_own_settings_is_an_error(host, ours):
    write(host.config, S3)
    with pytest.raises(UsageError, match=f"^--{next(iter(ours))}: "):
        load(ours, {})
