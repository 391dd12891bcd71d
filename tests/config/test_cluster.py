"""Finding the k3s or RKE2 server, and taking settings from its files and flags.

An unusable value in the server's configuration stops only the part that needs it.
"""

import json
import subprocess
import sys

import pytest

from coordinator.config.s3 import settings_in_url
from coordinator.config.server.config_yaml import ALIASES, KEYS, REDACTED, read_flags
from coordinator.config.server.settings import NodeArgs
from coordinator.config.settings import Sources, load
from coordinator.config.shown import shown_settings
from coordinator.core.errors import UsageError
from tests.support.hosts import Host, write
from tests.support.restores import invoke

SECRET = "hunter2"


def test_drop_ins_replace_and_append_in_name_order(host):
    write(host.config, "etcd-arg: a=1\netcd-snapshot-retention: 1\nnode-label: x\nnode-label: y\n---\n")
    last = host.drop_in("20.YML", "\ufeffetcd-arg+: [c=3]\r\netcd-snapshot-retention: '3'\r\n")
    host.drop_in("10.yaml", '{"etcd-arg+": "b=2", "etcd-snapshot-retention": 2, "kubeconfig": "/not/ours"}')
    host.drop_in("30.yaml.bak", "etcd-snapshot-retention: 4")
    host.drop_in("40.yaml/inner.yaml", "etcd-snapshot-retention: 4")
    loaded = load({}, {})
    assert (loaded.settings.etcd_arg, loaded.settings.kubeconfig) == (("a=1", "b=2", "c=3"), None)
    assert loaded.settings.etcd_snapshot_retention == 3
    assert loaded.given["etcd-snapshot-retention"].origin == str(last)
    assert load({"etcd-snapshot-retention": "9"}, {}).settings.etcd_snapshot_retention == 9
    assert load({"cluster-config": "off"}, {}).cluster is None


def test_a_distribution_is_found_by_its_data_alone(host, tmp_path):
    assert load({}, {}).cluster is None
    write(Host(tmp_path, "rke2").server / "db/etcd/config", "listen-client-urls: https://127.9.9.9:1")
    write(host.config, "node-name: left-over")
    settings = load({}, {}).settings
    assert (settings.distribution, settings.etcd_urls) == ("rke2", ("https://127.9.9.9:1",))
    write(host.server / "db/etcd/config", "")
    with pytest.raises(UsageError, match="both k3s and RKE2"):
        load({}, {})


def test_a_named_file_must_exist(host, tmp_path):
    with pytest.raises(UsageError, match="there is no"):
        load({"cluster-config": str(tmp_path / "typo.yaml")}, {})


@pytest.mark.parametrize(("disabled", "prefix"), [("false", "coordinator"), ("'True'", "nightly")])
def test_our_prefix_avoids_the_servers_while_it_takes_snapshots(host, disabled, prefix):
    write(host.config, f"etcd-disable-snapshots: {disabled}\netcd-snapshot-name: nightly")
    loaded = load({}, {})
    assert (loaded.settings.etcd_snapshot_name, bool(loaded.settings.schedule)) == (prefix, True)
    assert loaded.cluster.snapshots_enabled == (disabled == "false")
    assert loaded.cluster.values["etcd-snapshot-name"] == "nightly"


def test_the_servers_s3_settings_count_only_with_its_switch(host):
    write(host.config, "etcd-s3-bucket: theirs\netcd-s3-folder: f")
    assert not load({}, {}).settings.uses_s3
    assert load({"etcd-s3": "true"}, {}).settings.etcd_s3_bucket == "theirs"
    assert load({"etcd-s3-bucket": "ours"}, {}).settings.s3_options().place.folder == ""


def test_a_url_at_the_top_of_a_bucket_does_not_get_the_servers_folder(host):
    write(host.config, "etcd-s3: true\netcd-s3-bucket: theirs\netcd-s3-folder: f")
    assert load(settings_in_url("s3://other/name-n1-1"), {}).settings.etcd_s3_folder == ""


def test_a_config_named_like_the_kubeconfig_is_not_taken_for_one(host, tmp_path):
    path = write(tmp_path / "k3s.yaml", "node-name: n1")
    assert load({"cluster-config": str(path)}, {}).settings.kubeconfig is None


def test_a_file_that_the_server_would_refuse_is_named_with_a_way_out(host):
    write(host.config, "etcd-snapshot-schedule-cron: */5 * * * *")
    with pytest.raises(UsageError, match=r"config.yaml, line 1: not valid YAML.*cluster-config to off"):
        load({}, {})


def test_yaml_that_only_the_servers_parser_accepts_is_read(host):
    text = "etcd-snapshot-retention:\t9\t# kept\n~: x\nnode-label: &a x\nnode-name: &a n1\ntoken: ~\n"
    write(host.config, text + "---\netcd-snapshot-retention: 1\n")
    loaded = load({}, {})
    assert (loaded.settings.etcd_snapshot_retention, loaded.settings.node) == (9, "n1")
    assert loaded.settings.secret("token") == ""
    assert "second YAML document" in loaded.warnings[0]


def test_the_spellings_of_the_snapshot_command_count_below_the_servers_own(host):
    write(host.config, {"snapshot-compress": True, "s3": True, "s3-bucket": "b", "s3-retention": 1})
    loaded = load({}, {})
    settings = loaded.settings
    assert (settings.etcd_snapshot_compress, settings.uses_s3, settings.etcd_s3_bucket) == (True, True, "b")
    assert loaded.given["etcd-snapshot-compress"].origin == f"{host.config} (as snapshot-compress)"
    assert settings.retention("s3") == settings.retention("local")
    assert loaded.cluster.values == {}  # The server skips them all.
    host.drop_in("own.yaml", {"etcd-snapshot-compress": False})
    assert not load({}, {}).settings.etcd_snapshot_compress


@pytest.mark.parametrize("is_ours", [False, True])
def test_no_spelling_of_the_snapshot_command_moves_or_prunes_scheduled_copies(host, is_ours):
    s3 = {"etcd-s3": "true", "etcd-s3-bucket": "b"}
    write(host.config, {} if is_ours else s3)

    def places_and_retention():
        settings = load(s3 if is_ours else {}, {}).settings
        policies = settings.retention("local"), settings.retention("s3")
        return settings.snapshot_directory, settings.s3_options(), policies

    before = places_and_retention()
    host.drop_in("manual.yaml", {"snapshot-retention": 2, "dir": "/d", "s3-folder": "f", "s3-retention": 1})
    assert places_and_retention() == before


def test_a_relative_data_directory_starts_at_the_root(host, tmp_path):
    write(host.config, "data-dir: srv/k3s")
    assert load({}, {}).settings.server_directory == tmp_path / "srv/k3s/server"


def test_the_api_servers_own_encryption_configuration_is_used(host, tmp_path):
    path = write(tmp_path / "encryption.yaml", "")
    arguments = [f"--encryption-provider-config={path}", "encryption-provider-config-automatic-reload=true"]
    write(host.config, {"kube-apiserver-arg": arguments})
    assert load({}, {}).settings.encryption_config == path
    other = write(tmp_path / "other.yaml", "")
    line = f"--kube-apiserver-arg encryption-provider-config={other} --kube-apiserver-arg=token={SECRET}"
    flags = read_flags(line.split())
    assert Sources({}, {}, NodeArgs("n1", flags)).resolve().settings.encryption_config == other
    assert SECRET not in json.dumps(flags)


def test_an_external_etcd_is_used_unless_the_server_has_its_own(host):
    files = {"datastore-cafile": "/ca", "datastore-certfile": "/crt", "datastore-keyfile": "/key"}
    write(host.config, {"datastore-endpoint": "https://127.9.9.1:1,https://127.9.9.2:1"} | files)
    write(host.server / "db/state.db", "")
    loaded = load({}, {})
    settings = loaded.settings
    assert settings.etcd_urls == ("https://127.9.9.1:1", "https://127.9.9.2:1")
    assert list(map(str, (settings.etcd_cacert, settings.etcd_cert, settings.etcd_key))) == [*files.values()]
    assert not (loaded.cluster.no_etcd or loaded.cluster.snapshots_enabled)
    write(host.server / "db/etcd/config", "listen-client-urls: https://127.9.9.9:1")
    settings = load({}, {}).settings
    assert (settings.etcd_urls, settings.etcd_cert.name) == (("https://127.9.9.9:1",), "client.crt")


@pytest.mark.parametrize(
    ("endpoint", "said"),
    [
        (f"postgres://k3s:{SECRET}@127.0.0.1:1/k3s", "keeps its data in PostgreSQL"),
        (f"mysql://k3s:{SECRET}@tcp(127.0.0.1:1)/k3s", "keeps its data in MySQL"),
        (f"https://k3s:{SECRET}@127.0.0.1:1", "no snapshot can be taken"),
    ],
)
def test_a_datastore_that_cannot_be_saved_is_named_without_its_password(host, endpoint, said):
    write(host.config, {"datastore-endpoint": endpoint})
    shown = invoke("config").output
    assert said in shown
    # Were the refusal to break, this certificate would still stop the save before any connection.
    refusal = invoke("save", "--etcd-cacert", host.config, code=2).stderr
    assert said in refusal and str(host.config) in refusal
    assert SECRET not in shown + refusal + invoke("ls").output


def test_flags_beat_files_except_where_the_server_hid_them(host):
    write(host.config, f"etcd-s3-bucket: file\netcd-s3-secret-key: {SECRET}\netcd-arg: a=1")
    line = (
        "server --etcd-s3 --etcd-s3-bucket flag --etcd-s3-secret-key ******** --etcd-s3-access-key ********"
    )
    flags = read_flags(f"{line} --etcd-arg a=1 --etcd-arg=b=2 -d /moved --etcd-s3-insecure false".split())
    loaded = Sources({}, {}, NodeArgs("n1", flags)).resolve()
    settings = loaded.settings
    assert (settings.etcd_s3_bucket, settings.secret("etcd-s3-secret-key")) == ("flag", SECRET)
    assert (settings.etcd_arg, settings.etcd_s3_insecure) == (("a=1", "b=2"), False)
    assert str(settings.etcd_cert) == "/moved/server/tls/etcd/client.crt"
    assert "etcd-s3-access-key as a flag" in loaded.warnings[0]


@pytest.mark.parametrize(
    ("beside", "used"),
    [("etcd-s3-retention: 3", True), ("etcd-s3-timeout: 300s", True), ("etcd-s3-bucket: b", False)],
)
def test_the_secret_is_ignored_beside_other_s3_options(host, beside, used):
    write(host.config, f"etcd-s3: true\netcd-s3-config-secret: s\n{beside}")
    secret = {"etcd-s3-bucket": "secret", "etcd-s3-insecure": "perhaps"}
    loaded = Sources({}, {}, s3_secret=secret).resolve()
    assert loaded.settings.etcd_s3_bucket == ("secret" if used else "b")
    assert ("cannot be read" if used else "ignores") in loaded.warnings[0]


def test_another_programs_flags_are_not_taken_for_the_servers():
    line = "--kubelet-arg --config=/k --etcd-arg --data-dir=/e --kubelet-arg --config /k --etcd-s3"
    assert read_flags(line.split()) == {"etcd-arg": ["--data-dir=/e"], "etcd-s3": "true"}


@pytest.mark.parametrize(
    ("line", "prefix"),
    [
        ("server", "coordinator"),
        ("server --etcd-disable-snapshots true", "etcd-snapshot"),
        ("", "etcd-snapshot"),
    ],
)
def test_the_servers_prefix_is_avoided_until_it_has_restarted(host, line, prefix):
    flags = read_flags(line.split())
    write(host.config, "etcd-disable-snapshots: true")
    assert Sources({}, {}, NodeArgs("n1", flags)).resolve().settings.etcd_snapshot_name == prefix


def test_a_rotated_session_token_beats_the_one_that_the_server_started_with(host):
    write(host.config, "etcd-s3: true\netcd-s3-bucket: b\netcd-s3-session-token: new")
    settings = Sources({}, {}, NodeArgs("n1", {"etcd-s3-session-token": "old"})).resolve().settings
    assert settings.secret("etcd-s3-session-token") == "new"


def test_the_token_comes_from_the_first_source_that_has_one(host, tmp_path):
    write(host.config, f"token-file: {tmp_path}/token")
    write(host.server / "token", "from-data\n")
    write(tmp_path / "token", "\n")
    assert load({}, {}).settings.secret("token") == "from-data"
    write(tmp_path / "token", "from-file")
    assert load({}, {}).settings.secret("token") == "from-file"
    host.drop_in("10.yaml", "token: from-config")
    assert load({}, {}).settings.secret("token") == "from-config"


def test_config_shows_origins_and_no_secrets_and_takes_k3s_spellings(host):
    write(host.config, f"token: {SECRET}\netcd-s3-access-key: {SECRET}\netcd-s3-secret-key: {SECRET}")
    places = ("--s3", "--s3-bucket=b", "--dir", host.snapshots)
    flags = (*places, "--snapshot-compress", "--snapshot-retention", 2)
    shown = json.loads(invoke("config", "-o", "json", *flags).stdout)
    assert shown["etcd-s3-secret-key"] == {"value": "(hidden)", "origin": str(host.config)}
    assert shown["etcd-s3-bucket"] == {"value": "b", "origin": "--etcd-s3-bucket"}
    assert (shown["etcd-snapshot-compress"]["value"], shown["etcd-s3-retention"]["value"]) == (True, 2)
    assert SECRET not in json.dumps(shown) + invoke("config", *flags).output
    assert invoke("list").stdout == invoke("l").stdout == invoke("ls").stdout


def test_help_imports_no_heavy_library():
    line = [sys.executable, "-X", "importtime", "-m", "coordinator", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip().partition(".")[0] for row in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"grpc", "aetcd", "botocore", "aiobotocore", "kubernetes_asyncio", "aiohttp"}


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
