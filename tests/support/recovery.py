"""Fake hosts on which the real `recover` commands run, each a root directory with stand-in programs."""

import json
import os
import shlex
import signal
import stat
import subprocess
import sys
from pathlib import Path

from coordinator.recover.progress import RECORDS, Record
from coordinator.repository.ledger_entries import PREFIX as LEDGER_PREFIX
from coordinator.rig import process
from coordinator.rig.instance import write_config
from tests.support.hosts import write_script

_REPOSITORY = Path(__file__).parents[2]
# It keeps each unit's state in files, and runs the script <unit>.start or <unit>.stop if there is one.
_SYSTEMCTL = """
cd {units} || exit 1
echo "systemctl $*" >> ../calls
verb= now= names=
for word; do
    case $word in
    --now) now=1 ;;
    -*) ;;
    *) if [ -z "$verb" ]; then verb=$word; else names="$names ${{word%.service}}"; fi ;;
    esac
done
hook() {{ [ ! -x "$1" ] || "./$1"; }}
up() {{ [ -e "$1.active" ] || {{ hook "$1.start" && : > "$1.active"; }}; }}
down() {{ [ ! -e "$1.active" ] || {{ hook "$1.stop" && rm "$1.active"; }}; }}
for unit in $names; do
    case $verb in
    is-active) [ -e "$unit.active" ] && echo active || {{ echo inactive; exit 3; }} ;;
    is-enabled) [ -e "$unit.enabled" ] && echo enabled || {{ echo disabled; exit 1; }} ;;
    start) up "$unit" ;;
    stop) down "$unit" ;;
    restart) down "$unit" && up "$unit" ;;
    enable) : > "$unit.enabled"; [ -z "$now" ] || up "$unit" ;;
    disable) rm -f "$unit.enabled"; [ -z "$now" ] || down "$unit" ;;
    esac || exit 1
done
"""


class FakeHost:
    """A host whose files are below `root`, and whose programs are those in `bin`.

    `bin` always holds a systemctl, which a test may replace, so the machine's own is never run.
    """

    def __init__(self, directory, node, address, settings=None):
        self.directory, self.node, self.address = directory, node, address
        self.root, self.bin, self.units = directory / "root", directory / "bin", directory / "units"
        for made in (self.root, self.units, directory / "tmp"):
            made.mkdir(parents=True, exist_ok=True)
        self.settings = {"node-name": node, **(settings or {})}
        self.env = {}
        self.patch = ""  # Python code that each command runs first.
        self.program("systemctl", _SYSTEMCTL.format(units=shlex.quote(str(self.units))))

    def path(self, on_host):
        return self.root / str(on_host).lstrip("/")

    def program(self, name, commands):
        """Put a shell script on the host's PATH. It gets no variables but PATH and HOME."""
        return write_script(self.bin / name, commands)

    def unit(self, name, *, active=False, enabled=False, start=None, stop=None):
        """Set a unit's state, and the shell commands that start and stop it."""
        for state, wanted in (("active", active), ("enabled", enabled)):
            marker = self.units / f"{name}.{state}"
            marker.touch() if wanted else marker.unlink(missing_ok=True)
        for verb, commands in (("start", start), ("stop", stop)):
            if commands is not None:
                write_script(self.units / f"{name}.{verb}", commands)

    def unit_is(self, state, name):
        return (self.units / f"{name}.{state}").exists()

    def calls(self):
        """Return the command lines that systemctl has been given, and any that a stand-in has added."""
        log = self.directory / "calls"
        return log.read_text().splitlines() if log.exists() else []

    def record(self):
        """Return the newest progress record, or None."""
        files = sorted(self.path(RECORDS).glob("*.json"))
        return Record.model_validate_json(files[-1].read_bytes()) if files else None

    def tree(self, *, leftovers=True):
        return tree(self.root, leftovers=leftovers)

    def begin(self, *args, at_step=None, after_change=None, signal=signal.SIGKILL, config=True, **options):
        """Start `coordinator ARGS` with this host's settings, and return the `Popen`.

        It sends itself `signal` when the step begins that has the number or holds the text `at_step`, or
        after the n-th write of its record or rename, counted from 1.
        """
        fake = {"root": str(self.root), "addresses": [self.address], "patch": self.patch}
        fake |= {"at_step": at_step, "after_change": after_change, "signal": int(signal)}
        env = {
            "FAKE_HOST": json.dumps(fake),
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            "TMPDIR": str(self.directory / "tmp"),
            "COORDINATOR_CLUSTER_CONFIG": "",
        }
        named = ["--config", write_config(self.directory / "config.yaml", self.settings)] if config else []
        return subprocess.Popen(
            process.tethered([sys.executable, "-m", "tests.support.on_fake_host", *args, *named]),
            env=process.child_environment(env | self.env),
            cwd=_REPOSITORY,
            text=True,
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )

    def run(self, *args, code=0, **options):
        """Like `begin`, and wait for the end. `code` is the exit code to assert, or None."""
        return finish(self.begin(*args, **options), code)

    def apply(self, plan_file, *args, **options):
        return self.run("recover", "apply", plan_file, "--yes", *args, **options)

    def undo(self, *args, **options):
        return self.run("recover", "undo", "--yes", *args, **{"config": False} | options)


def finish(child, code=0, timeout=180):
    """Wait for a command from `FakeHost.begin`. A killed one has the code `-signal.SIGKILL`."""
    with child:
        try:
            stdout, stderr = child.communicate(timeout=timeout)
        finally:
            child.kill()
    assert code is None or child.returncode == code, f"exit code {child.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)


def tree(root, *, leftovers=True):
    """Return each path below `root` with its mode and content or target.

    Without `leftovers`, the progress records, what a recovery keeps out of the way, and directories that
    hold nothing else are left out.
    """
    found = {}
    for path in sorted(root.rglob("*"), reverse=True):
        if path.name.startswith(LEDGER_PREFIX):  # A recovery adds to it, and no undo takes that back.
            continue
        name, mode = path.relative_to(root), path.lstat().st_mode
        if not leftovers:
            hidden = any(part.startswith((".recovery-", ".before-recovery-")) for part in name.parts)
            only_holds_them = (
                stat.S_ISDIR(mode) and any(path.iterdir()) and not any(p.parent == name for p in found)
            )
            if hidden or only_holds_them or ("/" / name).is_relative_to(RECORDS):
                continue
        content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
        found[name] = (mode, content)
    return {f"/{name}": entry for name, entry in sorted(found.items())}
