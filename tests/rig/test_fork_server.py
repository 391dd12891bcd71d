"""A coordinator from the fork server must behave as one in a new interpreter does."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator.rig import process
from coordinator.rig.instance import COORDINATOR
from tests.support import forking, wait_until

WAITING = ("config", "--config", "/dev/stdin")  # It runs until its input ends.


@pytest.fixture(autouse=True)
def _forked_even_with_real_command(fork_server):
    fork_server.enabled = True


def start(*args, env=None, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    line = process.tethered([*COORDINATOR, *args])
    return subprocess.Popen(line, env=process.child_environment(env), text=True, **pipes, **options)


@pytest.mark.parametrize(("settings", "code"), [("etcd-snapshot-dir: here", 0), ("no-such: 1", 2)])
def test_input_output_variables_directory_and_exit_code_are_the_same(fork_server, tmp_path, settings, code):
    results = []
    for fork_server.enabled in (True, False):
        with start(*WAITING, "-o", "json", env={"COORDINATOR_NODE_NAME": "mine"}, cwd=tmp_path) as child:
            assert forking.is_forked(child.pid) == fork_server.enabled
            assert Path(f"/proc/{child.pid}/cwd").resolve() == tmp_path
            results.append((*child.communicate(settings), child.returncode))
    assert results[0] == results[1]
    assert results[0][2] == code
    assert code or "mine" in json.dumps(json.loads(results[0][0]))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_it_is_a_child_that_can_be_frozen_and_ended(number):
    with start(*WAITING, start_new_session=True) as child:
        assert forking.is_forked(child.pid)
        assert os.getsid(child.pid) == child.pid
        child.send_signal(signal.SIGSTOP)
        assert os.waitid(os.P_PID, child.pid, os.WSTOPPED).si_status == signal.SIGSTOP
        child.send_signal(number)
        child.send_signal(signal.SIGCONT)
        assert child.wait(30) == -number


def test_a_site_hook_gets_a_new_interpreter(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(42)")
    assert (
        process.run([*COORDINATOR, "--help"], env={"PYTHONPATH": str(tmp_path)}, check=False).returncode == 42
    )


@pytest.mark.endurance
def test_it_dies_with_the_test_process():
    script = (
        "from tests.rig.test_fork_server import *; forking.install(); "
        "child = subprocess.Popen(process.tethered([*COORDINATOR, *WAITING])); "
        "assert forking.is_forked(child.pid); print(child.pid, flush=True); signal.pause()"
    )
    root, pipe = Path(__file__).parents[2], subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], cwd=root, stdin=pipe, stdout=pipe) as parent:
        try:
            copy = os.pidfd_open(int(parent.stdout.readline()))
        finally:
            parent.kill()
        wait_until(lambda: select.select([copy], [], [], 0)[0], "the copy to end")
        os.close(copy)
