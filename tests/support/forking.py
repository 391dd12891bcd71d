"""Starts the coordinator's processes from a fork server, which saves each about 2 s of imports.

After `install()`, `subprocess.Popen` asks the server for every `tethered([*COORDINATOR, ...])`. That is how
the rig starts services and commands. The result is an ordinary child process, with its own id, arguments,
environment and streams. A new interpreter still starts:

- for any other command line, such as one under resource limits or in a shell;
- if a variable that is read at start-up differs from the server's, such as the PYTHONPATH of a site hook;
- in tests marked `real_command`, and everywhere with `pytest --real-command`.
"""

import contextlib
import ctypes
import inspect
import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import coordinator.datastores.etcd  # noqa: F401 (It sets gRPC's variables, which the server must start with.)
from coordinator.rig import process
from coordinator.rig.instance import COORDINATOR

SCRIPT = Path(__file__).with_name("fork_server.py")
_MODULES = (COORDINATOR[-1], "tests.support.on_fake_host")
_PR_SET_CHILD_SUBREAPER = 36
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "MALLOC_", "GRPC_", "SSL_", "AIOHTTP_", "HOME")
# The arguments of Popen that the server does not carry out, with the values that ask for nothing.
_UNSUPPORTED = {
    "executable": None,
    "preexec_fn": None,
    "close_fds": True,
    "pass_fds": (),
    "shell": False,
    "restore_signals": True,
    "uid": None,
    "gid": None,
    "gids": None,
    "umask": -1,
    "process_group": -1,
}
_Popen = subprocess.Popen


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


class ForkServer:
    """Starts on first use, and ends when this process does."""

    def __init__(self):
        self.enabled = True
        self._env = process.child_environment()
        self._lock = threading.Lock()
        self._channel = self._process = None

    def can_run(self, env):
        return self.enabled and _read_at_start(env) == _read_at_start(self._env)

    def fork(self, module, args, env, cwd, streams, new_session):
        """Gives the id of the new child."""
        request = {
            "parent": os.getpid(),
            "module": module,
            "args": args,
            "env": {name: os.fsdecode(value) for name, value in env.items()},
            "cwd": os.path.abspath(cwd or "."),
            "umask": int(re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text())[1], 8),
            "new_session": new_session,
        }
        with self._lock:
            try:
                if self._channel is None:
                    self._start()
                with _adopting_orphans():
                    socket.send_fds(self._channel, [json.dumps(request).encode()], streams)
                    return int(self._answer())
            except BaseException:  # A late answer must not be taken for that of the next request.
                self.close()
                raise

    def _answer(self):
        if not (answer := self._channel.recv(32)):
            raise process.RigError("the fork server has ended; its error is on stderr")
        return answer

    def _start(self):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.settimeout(process.START_TIMEOUT)
        with theirs:
            self._process = _Popen(
                [sys.executable, "-P", SCRIPT, str(theirs.fileno())],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._answer()

    def close(self):
        if self._channel:
            self._channel.close()
            self._process.kill()
            self._process.wait()
            self._channel = None


@contextlib.contextmanager
def _adopting_orphans():
    """Only for this moment, or the children of a killed coordinator would stay here as zombies."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0)


def install():
    """Gives the server, which the caller closes."""
    server, prefix = ForkServer(), process.tethered(COORDINATOR[:-1])
    signature = inspect.signature(_Popen._execute_child)

    class Popen(_Popen):
        # Popen has no public way to take over a process. This is the step in which it forks.
        def _execute_child(self, *arguments):
            asked = signature.bind(self, *arguments).arguments
            args, env = asked["args"], os.environ if asked["env"] is None else asked["env"]
            plain = all(asked[name] == value for name, value in _UNSUPPORTED.items())
            known = isinstance(args, list) and args[: len(prefix) + 1] in ([*prefix, m] for m in _MODULES)
            if not (plain and known and server.can_run(env)):
                return super()._execute_child(*arguments)
            ends = (asked["p2cread"], asked["c2pwrite"], asked["errwrite"])
            streams = [own if end == -1 else end for own, end in enumerate(ends)]
            module, *words = args[len(prefix) :]
            self.pid = server.fork(module, words, env, asked["cwd"], streams, asked["start_new_session"])
            self._child_created = True
            pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
            return self._close_pipe_fds(*(asked[name] for name in pipes))

    subprocess.Popen = Popen
    return server


def is_forked(pid):
    return os.fsencode(SCRIPT) in Path(f"/proc/{pid}/cmdline").read_bytes()
