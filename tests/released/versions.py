"""The released code and the present code, each of which can be run as a process.

The release is unpacked from git history into .venv, once. It uses the packages of the present environment
where they have the versions that the release pinned, and gets the others installed beside it.
"""

import fcntl
import functools
import importlib.metadata
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from coordinator.rig import process
from coordinator.rig.binaries import DOWNLOAD_PREFIX
from coordinator.rig.instance import COORDINATOR, Instance

COMMIT = "19ac44e99cc9d965fbbac6e922851162796cc50d"
SHORT_COMMIT = COMMIT[:7]
ROOT = Path(__file__).resolve().parents[2]

# Every process proves which code it has imported, so that no version is ever compared with itself.
_LAUNCHER = """
import pathlib, runpy, sys
import coordinator
wanted, found = pathlib.Path(sys.argv.pop(1)), pathlib.Path(coordinator.__file__).resolve().parents[1]
if found != wanted:
    sys.exit(f"this process should run the code in {wanted}, but has imported that in {found}")
del sys.argv[0]
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@dataclass(frozen=True)
class Version:
    """One version of the coordinator's code, and how to run it."""

    name: str
    root: Path
    packages: tuple[Path, ...] = ()

    @property
    def env(self):
        return {"PYTHONPATH": os.pathsep.join(map(str, (self.root, *self.packages)))}

    def command(self, *args):
        """The command line for `python SCRIPT ...` or `python -m MODULE ...`. It needs `env`."""
        return [sys.executable, "-P", "-c", _LAUNCHER, self.root, *args]

    def python(self, *args, env=None, **options):
        """Run `command` to its end. The options are those of `process.run`."""
        return process.run(self.command(*args), env={**(env or {}), **self.env}, **options)


class VersionedInstance(Instance):
    """A coordinator that runs the code of the given version."""

    def __init__(self, version, directory, settings):
        super().__init__(directory, settings)
        self.version = version
        self.env |= version.env

    def command(self):
        return self.version.command("-m", "coordinator", *super().command()[len(COORDINATOR) :])

    def run(self, command, *args, timeout=180):
        line = ("-m", "coordinator", command, "--config", self._write_config(), *args)
        return self.version.python(*line, env=self.env, check=False, timeout=timeout)


PRESENT = Version("present", ROOT)


@functools.cache
def released(repository=ROOT):
    """The released version, which is installed unless it already is."""
    directory = repository / ".venv" / f"released-{SHORT_COMMIT}"
    directory.mkdir(parents=True, exist_ok=True)
    directory = directory.resolve()
    source, packages = directory / "source", directory / "packages"
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several test workers may ask at once.
        if not source.exists():
            _unpack(repository, source)
        _install_pins(source / "requirements.lock", packages)
    return Version(SHORT_COMMIT, source, (packages,))


def _unpack(repository, source):
    draft, archive = source.with_name("draft"), source.with_name("source.tar")
    done = process.run(["git", "-C", repository, "archive", "--output", archive, COMMIT], check=False)
    if done.returncode:
        raise process.RigError(
            f"the released commit {SHORT_COMMIT} cannot be read from the git history of {repository} "
            f"({done.stderr.strip()}); use a full clone, or run 'git fetch --unshallow'"
        )
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    process.run(["tar", "--extract", "--no-same-owner", "--file", archive, "--directory", draft])
    archive.unlink()
    process.run([sys.executable, "-m", "compileall", "-q", "-s", draft, "-p", source, draft / "coordinator"])
    draft.rename(source)


def _install_pins(lock_file, packages):
    def is_met(pin):
        found = importlib.metadata.distributions(name=pin.name, path=[str(packages), *sys.path])
        return any(first.version in pin.specifier for first in list(found)[:1])

    pins = [Requirement(line) for line in lock_file.read_text().splitlines() if line]
    if lacking := [str(pin) for pin in pins if (not pin.marker or pin.marker.evaluate()) and not is_met(pin)]:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", packages]
        proxies = {
            name.removeprefix(DOWNLOAD_PREFIX): value
            for name, value in os.environ.items()
            if name.startswith(DOWNLOAD_PREFIX)
        }
        process.run([*pip, *lacking], env=proxies, timeout=600)
