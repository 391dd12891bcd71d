"""The flags and variables in the server's systemd unit or OpenRC script."""

import os

import pytest

from coordinator.config.server.config_yaml import REDACTED
from coordinator.config.server.settings import NodeArgs
from coordinator.config.server.unit import read_unit
from coordinator.config.settings import Sources, load
from tests.support.hosts import UNIT, Host, install, write
from tests.support.restores import invoke

SECRET = "hunter2"
KEYS = f"AWS_ACCESS_KEY_ID='id'\nAWS_SECRET_ACCESS_KEY='{SECRET}'\n"
PROXY = f"http://me:{SECRET}@127.0.0.1:1"
S3 = {"etcd-s3": True, "etcd-s3-bucket": "b", "etcd-s3-endpoint": "s3.example.test"}


def options(flags=None, environment=None):
    return load(flags or {}, environment or {}).settings.s3_options()


def test_flags_beat_the_files_which_beat_the_variables(host, tmp_path):
    write(host.config, "etcd-snapshot-retention: 1\nnode-name: file\netcd-disable-snapshots: true")
    variables = "K3S_NODE_NAME=variable\nK3S_TOKEN='from-variable'\n"
    unit = install(
        tmp_path, "--etcd-snapshot-compress", "--etcd-snapshot-retention", "9", variables=variables
    )
    loaded = load({}, {})
    settings = loaded.settings
    assert (settings.etcd_snapshot_retention, settings.etcd_snapshot_compress) == (9, True)
    assert (settings.node, settings.secret("token")) == ("file", "from-variable")
    assert (settings.etcd_snapshot_name, loaded.warnings) == ("etcd-snapshot", ())
    assert loaded.given["etcd-snapshot-retention"].origin == str(unit)
    assert loaded.given["token"].origin == f"$K3S_TOKEN in {unit}.env"


def test_the_unit_supplies_what_the_running_server_hides(host, tmp_path):
    install(tmp_path, "--etcd-s3-access-key=id", "--etcd-s3-secret-key", f"-{SECRET}", "--etcd-s3-bucket=new")
    running = {"etcd-s3": "true", "etcd-s3-bucket": "old"}
    running |= dict.fromkeys(("etcd-s3-access-key", "etcd-s3-secret-key"), REDACTED)
    loaded = Sources({}, {}, NodeArgs("n1", running)).resolve()
    found = loaded.settings.s3_options()
    assert (found.place.bucket, found.secret_key, loaded.warnings) == ("old", f"-{SECRET}", ())


def test_the_unit_leads_to_a_moved_config_and_data_directory(host, tmp_path):
    write(tmp_path / "opt/k3s.conf", "etcd-snapshot-retention: 9")
    install(
        tmp_path, "--config", "/opt/k3s.conf", variables=f"K3S_DATA_DIR={tmp_path}/moved", name="k3s-prod"
    )
    write(tmp_path / "etc/systemd/system/k3s.service", "[Service]\nExecStart=/bin/k3s agent -d /agent")
    settings = load({}, {}).settings
    assert (settings.etcd_snapshot_retention, settings.data_dir) == (9, tmp_path / "moved")


def test_a_named_config_gets_only_the_unit_that_uses_it(host, tmp_path):
    install(tmp_path, "--etcd-snapshot-retention=9")
    install(tmp_path / "mounted", "--etcd-snapshot-retention=7")
    for path, retention in (
        (host.config, 9),
        (Host(tmp_path / "mounted").config, 7),
        (tmp_path / "other", 5),
    ):
        settings = load({"cluster-config": str(write(path, ""))}, {}).settings
        assert settings.etcd_snapshot_retention == retention


def test_drop_ins_and_environment_files_count_in_systemds_order(host, tmp_path):
    write(
        tmp_path / "usr/local/lib/systemd/system/rke2-server.service",
        "[Service]\nEnvironmentFile=-/etc/default/%N\nEnvironmentFile=-/usr/local/lib/systemd/system/%N.env\n"
        "ExecStart=/usr/local/bin/rke2 server --etcd-snapshot-compress\n",
    )
    write(
        tmp_path / "usr/lib/systemd/system/rke2-server.service.d/10.conf", "[Service]\nEnvironment=A=hidden"
    )
    write(
        tmp_path / "etc/systemd/system/rke2-server.service.d/10.conf",
        "[Service]\nEnvironment=\"MORE=--etcd-arg 'a=1 2'\" B=unit\nExecStart=\n"
        "ExecStart=/usr/local/bin/rke2 server \\\n# --etcd-s3 \\\n $MORE --node-name=${B}${A} -t 5%%$$\\x21\n"
        "[Install]\nExecStart=/usr/local/bin/rke2 server\n",
    )
    write(tmp_path / "etc/default/rke2-server", "B=first")
    write(tmp_path / "usr/local/lib/systemd/system/rke2-server.env", "B=last")
    assert read_unit("rke2", tmp_path).flags == {"etcd-arg": ["a=1 2"], "node-name": "last", "token": "5%$!"}
    assert load({}, {}).settings.distribution == "rke2"


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("A=a b # c  ", "a b # c"),
        (" A = 'a\\b\"'\r", 'a\\b"'),
        ('A="a\\"\\$\\b\nc"', 'a"$\\b\nc'),
        ("A=a\\\nb\\ c'd'", "ab c'd'"),
        ("\ufeffA=a\n#A=b\n;A=c\nexport A=d", "a"),
        ("B=b\rA=a", "a"),
        ("B='\nA=a\n'", None),
    ],
)
def test_an_environment_file_is_read_as_systemd_reads_it(tmp_path, line, value):
    install(tmp_path, variables=line + "\n")
    found = read_unit("k3s", tmp_path).variables.get("A")
    assert (found and found.value) == value


def test_the_installers_openrc_script_is_read(host, tmp_path):
    write(
        tmp_path / "etc/init.d/k3s",
        '#!/sbin/openrc-run\nname=k3s\ncommand="/usr/local/bin/k3s"\ncommand_args="server \\\n'
        "\t'--etcd-snapshot-schedule-cron' \\\n\t'0 */6 * * *' \\\n\t${K3S_OPTS:-} \\\n\t'--etcd-s3' \\\n\n"
        '    >>/var/log/k3s.log 2>&1"\n',
    )
    write(tmp_path / "etc/conf.d/k3s", 'K3S_OPTS="--etcd-s3-bucket=b"  # Alpine\'s package\n')
    write(host.config.with_name("k3s.env"), "export AWS_ACCESS_KEY_ID=id\nAWS_SECRET_ACCESS_KEY='a'\\''$b'\n")
    settings = load({}, {}).settings
    assert (settings.schedule.text, settings.etcd_s3_bucket) == ("0 */6 * * *", "b")
    assert settings.s3_options().secret_key == "a'$b"
    (tmp_path / "etc/init.d/k3s").unlink()  # As in a pod.
    write(host.config, S3)
    assert options().secret_key == "a'$b"


@pytest.mark.parametrize(
    "command",
    [
        "/bin/sh -c 'exec /usr/local/bin/k3s server --node-name n1'",
        "-/usr/bin/nice /opt/k3s-1.33 --debug server --node-name n1",
    ],
)
def test_a_wrapped_command_is_read(tmp_path, command):
    write(tmp_path / UNIT, f"[Service]\nExecStart={command}")
    assert read_unit("k3s", tmp_path).flags["node-name"] == "n1"


@pytest.mark.parametrize(
    "text",
    [
        f"[Service]\nExecStart=/bin/k3s server --token '{SECRET}",
        "#" * (2 << 20),
        f"[Service]\nEnvironment=A={'a' * 100_000}\nExecStart=/bin/k3s server {'${A}' * 100_000}",
    ],
    ids=["open quote", "large", "expands without end"],
)
def test_a_unit_that_cannot_be_read_gives_a_warning(host, tmp_path, text):
    write(host.config, "etcd-snapshot-retention: 9")
    unit = write(tmp_path / UNIT, text)
    loaded = load({}, {})
    assert loaded.settings.etcd_snapshot_retention == 9
    assert str(unit) in loaded.warnings[0] and SECRET not in loaded.warnings[0]


def test_a_retention_from_a_file_that_cannot_be_read_does_not_become_the_default(host, tmp_path):
    install(tmp_path, "--etcd-snapshot-retention=${KEEP}")
    (tmp_path / "etc/default").mkdir()
    os.mkfifo(tmp_path / "etc/default/k3s")
    assert load({}, {}).settings.retention("local").rounds == 0


@pytest.mark.parametrize(
    "command",
    [
        "/bin/k3s server --etcd-s3-folder=%H --node-name n1",
        "/bin/sh -c 'exec /bin/k3s server --etcd-s3-folder $(basename $(hostname -f)) --node-name n1'",
        "/bin/sh -c 'exec /bin/k3s server --etcd-s3-folder=`hostname -f` --node-name n1'",
    ],
)
def test_a_value_that_is_expanded_at_the_start_is_not_taken_as_written(host, tmp_path, command):
    write(host.config, S3)
    write(tmp_path / UNIT, f"[Service]\nExecStart={command}")
    settings = load({}, {}).settings
    assert [(problem.setting, problem.stops) for problem in settings.problems] == [("etcd-s3-folder", "s3")]
    assert settings.node == "n1"


def test_the_units_keys_and_proxy_are_not_used_if_the_server_has_no_s3(host, tmp_path):
    write(host.config, "node-name: n1")
    install(tmp_path, variables=f"{KEYS}https_proxy={PROXY}\n")
    ours = options({"etcd-s3": "true", "etcd-s3-bucket": "b"})
    assert (ours.secret_key, ours.proxy) == ("", "")


def test_a_config_at_a_url_does_not_give_the_default_retention(host, tmp_path):
    write(host.server / "tls/present", "")
    install(tmp_path, "--config=https://127.0.0.1:1/config.yaml")
    assert load({}, {}).settings.retention("local").rounds == 0
    assert Sources({}, {}, NodeArgs("n1", {})).resolve().settings.problems == ()


def test_keys_and_proxy_are_used_for_the_servers_endpoint_and_never_shown(host, tmp_path):
    write(host.config, S3)
    install(tmp_path, variables=f"{KEYS}https_proxy={PROXY}\nHTTP_PROXY=http://127.0.0.1:2\n")
    assert (options().secret_key, options().proxy) == (SECRET, PROXY)
    assert options({"etcd-s3-insecure": "true"}).proxy == "http://127.0.0.1:2"
    shown = invoke("config").output + invoke("config", "-o", "json").output + repr(load({}, {}))
    assert "$AWS_SECRET_ACCESS_KEY in" in shown and SECRET not in shown
    assert SECRET not in "".join(os.environ.values())  # Children would inherit it.
    for untouched in (
        options({"etcd-s3-endpoint": "other.example.test"}),
        options(environment={"AWS_ACCESS_KEY_ID": "ours", "HTTPS_PROXY": "http://127.0.0.1:3"}),
    ):
        assert (untouched.secret_key, untouched.proxy) == ("", "")
    host.drop_in(
        "10.yaml", {"etcd-s3-access-key": "a", "etcd-s3-secret-key": "file", "etcd-s3-proxy": "none"}
    )
    assert (options().secret_key, options().proxy) == ("file", "none")


@pytest.mark.parametrize(
    ("endpoint", "no_proxy", "direct"),
    [
        ("s3.example.test", "other.test, Example.test", True),
        ("s3.example.test", "*.example.test", True),
        ("s3.example.test", "ample.test,.s3.example.test,s3.example.test:9000", False),
        ("s3.example.test:9000", "s3.example.test:9000", True),
        ("s3.example.test", "*", True),
        ("192.0.2.7:9000", "192.0.2.0/24", True),
        ("192.0.2.7:9000", "192.0.3.0/24", False),
        ("10.43.0.9", "", True),
        ("minio.backups.svc", "", True),
        ("127.0.0.1:1", "", True),
    ],
)
def test_no_proxy_is_read_as_the_server_reads_it(host, tmp_path, endpoint, no_proxy, direct):
    write(host.config, S3 | {"etcd-s3-endpoint": endpoint})
    install(tmp_path, variables=f"HTTPS_PROXY=127.0.0.1:1\nNO_PROXY={no_proxy}\n")
    assert options().proxy == ("" if direct else "http://127.0.0.1:1")


def test_a_socks_proxy_in_a_variable_stops_s3(host, tmp_path):
    write(host.config, S3)
    install(tmp_path, variables="HTTPS_PROXY=socks5://127.0.0.1:1")
    assert "$HTTPS_PROXY in" in options().unusable
    assert not options({"etcd-s3-proxy": "none"}).unusable


def test_the_secret_keeps_its_keys_and_gets_the_proxy(host, tmp_path):
    write(host.config, "etcd-s3: true\netcd-s3-config-secret: s")
    install(tmp_path, variables=f"{KEYS}HTTPS_PROXY={PROXY}")
    loaded = Sources({}, {}, s3_secret={"etcd-s3-bucket": "b"}).resolve()
    found = loaded.settings.s3_options()
    assert (found.place.bucket, found.secret_key, found.proxy) == ("b", "", PROXY)
    assert "k3s ignores its etcd-s3-config-secret" in loaded.warnings[0]
