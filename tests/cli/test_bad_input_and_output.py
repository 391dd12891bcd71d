"""Commands whose input is bad or whose output fails.

Bad files, flags and variables get one line and exit code 2, within 10 s of CPU time and 512 MiB. An output
that fails gives at most one line, and stops neither a command's work nor the service.
"""

import contextlib
import fcntl
import json
import os
import random
import signal
import subprocess
import sys

import pytest

from coordinator.rig import process
from coordinator.rig.instance import COORDINATOR
from tests.support import wait_until
from tests.support.http_clients import write_kubeconfig
from tests.support.metrics import metric
from tests.support.resource_limits import limited
from tests.support.services import coordinator_on, local_copies

pytestmark = pytest.mark.real_command


REPEATED_LIST = (
    "k: &a [" + "item, " * 8000 + "]\n" + "".join(f"k{number}: *a\n" for number in range(8000))
).encode()
CONTENTS = {
    "repeated list": REPEATED_LIST,
    "repeated text": b"k: &a " + b"x" * 500_000 + b"\netcd-arg: [" + b"*a," * 8000 + b"]",
    "nested aliases": b"a0: &a0 {k: x}\n"
    + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(12)).encode(),
    "alias of itself": b"k: &a [*a]",
    "deep": b"k: " + b"[" * 500_000,
    "many values": b"k: [" + b"a," * 500_000 + b"]",
    "junk": random.Random(1).randbytes(100_000),
    "nul": b"k: a\0b",
    "impossible escape": b'k: "\\UFFFFFFFF"',
    "long number": b"- " + b"1:" * 500_000 + b"1",
}
ENDLESS = ("zero", "fifo", "huge")
KINDS = (*CONTENTS, *ENDLESS, "directory")
NOWHERE = "127.0.0.1:1"


def bad_file(directory, kind):
    path = directory / "bad.yaml"
    if kind == "zero":
        return "/dev/zero"
    if kind == "fifo":
        os.mkfifo(path)
    elif kind == "directory":
        path.mkdir()
    elif kind == "huge":
        path.touch()
        os.truncate(path, 8 << 30)
    else:
        path.write_bytes(CONTENTS[kind])
    return path


def refusal(directory, *args, **variables):
    """The one line with which the command ends."""
    places = {
        "COORDINATOR_DATA_DIR": str(directory / "data"),
        "COORDINATOR_ETCD_ENDPOINTS": NOWHERE,
        "COORDINATOR_API_LISTEN": "127.0.0.1:0",
    }
    command = limited([*COORDINATOR, *args], CPU=10, DATA=512 << 20)
    done = process.run(command, env=places | variables, check=False, timeout=60)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr[-2000:]
    assert done.stderr.startswith("error: ")
    assert len(done.stderr) < 5000
    return done.stderr


def test_a_list_that_8000_aliases_repeat_is_refused(tmp_path):
    line = refusal(tmp_path, "config", "--config", bad_file(tmp_path, "repeated list"))
    assert "aliases" in line
    assert "write plain 'key: value' lines" in line


@pytest.mark.endurance
@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_bad_settings_file_is_named(tmp_path, kind):
    path = bad_file(tmp_path, kind)
    assert str(path) in refusal(tmp_path, "config", "--config", path)


@pytest.mark.endurance
@pytest.mark.parametrize("name", ["config.yaml", "config.yaml.d/more.yaml"])
@pytest.mark.parametrize("kind", ["repeated list", "huge"])
def test_a_bad_file_of_k3s_is_named_with_the_way_around_it(tmp_path, name, kind):
    folder = tmp_path / "etc/rancher/k3s"  # With this layout, the unit is looked for under tmp_path too.
    (folder / "config.yaml.d").mkdir(parents=True)
    bad_file(tmp_path, kind).rename(folder / name)
    line = refusal(tmp_path, "config", "--cluster-config", folder / "config.yaml")
    assert str(folder / name.partition("/")[0]) in line
    assert "set cluster-config to off" in line


S3 = ("--etcd-s3-bucket=b", f"--etcd-s3-endpoint={NOWHERE}", "--etcd-s3-access-key=a")
FILE_SETTINGS = {
    "kubeconfig": (("save",), ("nested aliases", "long number", "zero")),
    "identity-file": (("serve",), ("zero", "fifo")),
    "api-token-file": (("serve",), ("zero", "junk")),
    "api-tls-cert": (("serve", "--api-tls-key=/dev/null"), ("zero", "fifo")),
    "api-tls-ca": (("ls", f"--api-url=https://{NOWHERE}", "--api-token=t"), ("fifo",)),
    "etcd-cacert": (("save",), ENDLESS),
    "etcd-s3-secret-key-file": (("ls", *S3), ("huge",)),
    "etcd-s3-endpoint-ca": (("ls", *S3, "--etcd-s3-secret-key=s"), ("zero",)),
}


@pytest.mark.endurance
@pytest.mark.parametrize(
    ("setting", "kind"), [(name, kind) for name, (_, kinds) in FILE_SETTINGS.items() for kind in kinds]
)
def test_a_bad_key_or_credentials_file_is_named_with_its_setting(tmp_path, setting, kind):
    path = bad_file(tmp_path, kind)
    line = refusal(tmp_path, *FILE_SETTINGS[setting][0], f"--{setting}", path)
    assert setting in line
    assert str(path) in line


def test_an_endless_file_that_a_kubeconfig_names_is_refused(tmp_path):
    kubeconfig = write_kubeconfig(tmp_path, f"https://{NOWHERE}", {"tokenFile": "beside"})
    (tmp_path / "beside").symlink_to("/dev/zero")
    line = refusal(tmp_path, "save", "--kubeconfig", kubeconfig)
    assert f"its tokenFile is {tmp_path / 'beside'}" in line


@pytest.mark.endurance
@pytest.mark.parametrize(
    ("args", "variables", "cause"),
    [
        (["--keep-daily", "9" * 5000], {}, "keep-daily"),
        (["--etcd-snapshot-retention", "9" * 400], {}, "etcd-snapshot-retention"),
        (["--shutdown-grace", "9" * 30 + "h"], {}, "292 years"),
        (["--etcd-snapshot-schedule-cron", "9" * 100_000 + " * * * *"], {}, "schedule-cron"),
        (["--state-dir", "x" * 100_000], {}, "expected a path"),
        (["--etcd-s3-region", "\udcff"], {}, "not UTF-8"),
        (["--\udcff"], {}, "No such option"),
        ([], {"COORDINATOR_API_TOKEN": "\udcff"}, "not UTF-8"),
        (["--drill-schedule-cron=@daily"], {"TZ": "/dev/zero"}, "set TZ to"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_huge_or_undecodable_value_is_refused(tmp_path, args, variables, cause):
    assert cause in refusal(tmp_path, "save", *args, **variables)


def test_settings_may_come_through_a_pipe_and_use_aliases():
    done = subprocess.run(
        [*COORDINATOR, "config", "--config", "/dev/stdin", "-o", "json"],
        input=b"keep-daily: &count 7\nkeep-weekly: *count\n",
        env=process.child_environment(),
        capture_output=True,
        check=True,
        timeout=60,
    )
    assert json.loads(done.stdout)["keep-weekly"]["value"] == 7


def redirected(command, redirection):
    return ["bash", "-c", f'exec "$@" {redirection}', "bash", *command]


def run(*args, redirection="", **variables):
    return process.run(redirected([*COORDINATOR, *args], redirection), env=variables, check=False)


@pytest.mark.parametrize("args", [["--help"], ["config"]], ids=" ".join)
@pytest.mark.parametrize(("redirection", "cause"), [(">/dev/full", "No space left"), (">&-", "it is closed")])
def test_a_result_that_cannot_be_written_gives_one_line_and_exit_code_1(args, redirection, cause):
    done = run(*args, redirection=redirection)
    (line,) = done.stderr.splitlines()
    assert line.startswith(f"error: cannot write to stdout: {cause}")
    assert done.returncode == 1


def test_a_reader_that_has_gone_gives_exit_code_1_and_no_message():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [*COORDINATOR, "config"], stdout=pipe, stderr=subprocess.PIPE, env=process.child_environment()
        )
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_failing_stderr_changes_neither_result_nor_exit_code(redirection):
    warned = run("config", redirection=redirection, COORDINATOR_KEEP_DAYLY="1")
    assert (warned.returncode, warned.stdout.split()[0]) == (0, "Setting")
    refused = run("config", "--keep-daily=x", redirection=redirection)
    assert (refused.returncode, refused.stdout) == (2, "")


def test_a_character_that_the_encoding_lacks_is_escaped():
    done = run("config", "--state-dir", "/\N{SNOWMAN}", PYTHONIOENCODING="latin-1")
    assert (done.returncode, done.stderr) == (0, "")
    assert "/\\u2603" in done.stdout


@pytest.mark.endurance
def test_a_save_with_no_streams_at_all_stores_an_intact_copy(make_etcd, tmp_path):
    service = coordinator_on(make_etcd(size=1), tmp_path)
    assert run("save", "--config", service.config_file, redirection="<&- >&- 2>&-").returncode == 1
    (name,) = local_copies(service)
    assert service.run("verify", name).returncode == 0


@pytest.mark.endurance
@pytest.mark.parametrize("log", ["full", "closed", "broken", "unread"])
def test_the_service_goes_on_when_its_log_cannot_be_written(make_etcd, tmp_path, log):
    service = coordinator_on(
        make_etcd(size=1), tmp_path, etcd_snapshot_schedule_cron="@every 1s", etcd_snapshot_retention=0
    )
    os.mkfifo(fifo := tmp_path / "log")
    redirection = {"full": ">/dev/full 2>&1", "closed": ">&- 2>&-"}.get(log, f"2>{fifo}")
    command = redirected(service.command(), redirection)
    service.command = lambda: command
    with open(fifo, "r+b", buffering=0) as pipe:
        pipe.write(b"x" * fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        with service:
            if log == "broken":
                pipe.close()
            wait_until(lambda: len(local_copies(service)) >= 2)
            assert service.post().status == 201
            assert log == "closed" or metric(service, "lost_log_lines_total") > 0
            assert service.stop() == 0


@pytest.mark.parametrize("moment", ["loading", "reading settings"])
def test_ctrl_c_gives_no_traceback(tmp_path, moment):
    os.mkfifo(fifo := tmp_path / "settings")
    with (
        subprocess.Popen(
            [sys.executable, "-X", "importtime", *COORDINATOR[1:], "config", "--config", fifo],
            stderr=subprocess.PIPE,
            text=True,
            env=process.child_environment(),
        ) as command,
        contextlib.ExitStack() as stack,
    ):
        if moment == "loading":
            next(line for line in command.stderr if "click" in line)
        else:
            stack.enter_context(fifo.open("wb"))  # Returns once the command has opened it too.
        command.send_signal(signal.SIGINT)
        said = [line.strip() for line in command.stderr if line.strip() and "import time:" not in line]
    assert (command.returncode, said) in ((-signal.SIGINT, []), (1, ["Aborted!"]))


def test_an_unexpected_error_is_one_line_and_a_traceback_only_at_debug_level(tmp_path):
    """A broken installation provides the unexpected error."""
    (tmp_path / "pyrage.py").write_text("raise RuntimeError('half\\ninstalled')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = run("config", "--encrypt-to=age1", PYTHONPATH=path)
    (line,) = done.stderr.splitlines()
    assert line.startswith(
        "error: unexpected RuntimeError: half installed; run it again with --log-level debug"
    )
    assert done.returncode == 1
    assert "Traceback" in run("config", "--encrypt-to=age1", "--log-level=debug", PYTHONPATH=path).stderr
