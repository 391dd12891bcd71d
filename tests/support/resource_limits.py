"""Running the coordinator under real resource limits, and reading what it uses."""

import os
import sys
from pathlib import Path

from tests.support.forking import is_forked

_LIMITED = """
import os, resource, sys
for item in sys.argv[1].split():
    name, value = item.split("=")
    resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (int(value), int(value)))
os.execvp(sys.argv[2], sys.argv[2:])
"""


def limited(command, **limits):
    """Wrap a command so that it runs under resource limits such as `NOFILE=1024`."""
    text = " ".join(f"{name}={value}" for name, value in limits.items())
    return [sys.executable, "-I", "-S", "-c", _LIMITED, text, *command]


def open_files(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def peak_memory(pid):
    """The highest resident size so far, in MiB."""
    assert not is_forked(pid), "a forked process has fewer resident pages; mark the test real_command"
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM:")) / 1024
