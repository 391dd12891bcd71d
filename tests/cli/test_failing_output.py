"""An output that fails gives at most one line, and stops neither a command's work nor the service."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from coordinator.rig import process
from coordinator.rig.instance import COORDINATOR
from tests.support import wait_until
from tests.support.resource_limits import metric
from tests.support.services import coordinator_on, local_copies

pytestmark = pytest.mark.real_command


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
            assert log == "closed" or metric(service.get("/metrics").text, "lost_log_lines_total") > 0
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
