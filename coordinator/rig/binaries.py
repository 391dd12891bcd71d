"""Finds the servers' programs, installing them from conda-forge on first use."""

import asyncio
import fcntl
import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from coordinator.core.errors import CoordinatorError, UsageError, describe

BIN_VARIABLE = "COORDINATOR_RIG_BIN"
# A variable with this prefix applies, without the prefix, to downloads only. Tests keep their proxy there.
DOWNLOAD_PREFIX = "COORDINATOR_RIG_DOWNLOAD_"
PACKAGES = (
    "etcd >=3.4.16,<3.6",
    "kubernetes-server >=1.32,<1.35",
    "kubernetes-client >=1.32,<1.35",
    "minio-server >=2024.12,<2026",
)
PROGRAMS = ("etcd", "etcdctl", "kube-apiserver", "kubectl", "minio")
# Only tests need these, so each has an environment of its own.
TOOLS = {
    "age": "age >=1.1,<2",
    "age-keygen": "age >=1.1,<2",
    "docker-compose": "docker-compose >=2.24,<6",  # It can check compose.yaml without an engine.
    "helm": "kubernetes-helm >=3.14,<5",
    "zip": "zip >=3,<4",
}
# Only `make test-providers` needs this, so `fetch` leaves it out.
PROVIDERS = {"weed": "seaweedfs >=4.18,<5"}
# Only `make lint-release` needs these.
LINTERS = {"actionlint": "actionlint >=1.7,<2", "shellcheck": "shellcheck >=0.10,<1"}
INSTALL_TIMEOUT = 1800


def find(name: str) -> Path:
    """Return a program's path: in $COORDINATOR_RIG_BIN, else in the cache, installing it if needed."""
    if given := os.environ.get(BIN_VARIABLE):
        if not Path(given).is_dir():
            raise UsageError(f"{BIN_VARIABLE}: {given} is not a directory", "correct or unset it")
        if (path := Path(given).absolute() / name).is_file():
            return path
    package = (TOOLS | PROVIDERS | LINTERS).get(name)
    if not (path := installed([package] if package else PACKAGES) / name).is_file():
        raise CoordinatorError(f"{name} is not in {path.parent}", f"put it in the directory ${BIN_VARIABLE}")
    return path


def fetch(*, tools: bool = False) -> None:
    """Install the servers if they are missing, and with `tools` also the programs that only tests need."""
    for name in (*PROGRAMS, *TOOLS) if tools else PROGRAMS:
        find(name)


def restore_tool() -> Path:
    """Return the path of etcdutl if it came with the etcd in use. etcd 3.4 has only etcdctl."""
    etcdutl = find("etcd").with_name("etcdutl")
    return etcdutl if etcdutl.is_file() else find("etcdctl")


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "etcd-snapshot-coordinator"


def installed(packages: Sequence[str] = PACKAGES) -> Path:
    """Install these conda packages unless they are cached, and return their bin directory.

    Of several processes, one installs and the rest wait.
    """
    digest = hashlib.sha256(repr((platform.machine(), *packages)).encode()).hexdigest()[:12]
    prefix = cache_directory() / f"env-{digest}"
    fill_once(prefix, "install.lock", lambda: _install_in_child(prefix, packages))
    return prefix / "bin"


def fill_once(directory: Path, lock_name: str, fill: Callable[[], None]) -> None:
    """Call `fill` to populate a directory of the cache, unless an earlier call has completed it.

    Processes take turns through the lock file `lock_name`, which is beside the directory.
    """
    complete = directory / ".complete"
    if not complete.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with (directory.parent / lock_name).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                fill()
                complete.touch()


def download_environment() -> dict[str, str]:
    """Return the environment for a program that downloads.

    It is this process's, plus X for each variable COORDINATOR_RIG_DOWNLOAD_X. So a proxy can be set for
    downloads alone.
    """
    return os.environ | {
        name.removeprefix(DOWNLOAD_PREFIX): value
        for name, value in os.environ.items()
        if name.startswith(DOWNLOAD_PREFIX)
    }


def _install_in_child(prefix: Path, packages: Sequence[str]) -> None:
    # A child has its own environment and event loop, whatever the caller's are.
    print(f"Installing {'; '.join(packages)} from conda-forge into {prefix}", file=sys.stderr)
    try:
        subprocess.run(
            [sys.executable, "-m", "coordinator.rig.binaries", str(prefix), *packages],
            env=download_environment(),
            capture_output=True,
            text=True,
            timeout=INSTALL_TIMEOUT,
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        cause = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else "timed out"
        raise CoordinatorError(
            f"install from conda-forge: {cause}",
            f"check the network, or set {BIN_VARIABLE} to a directory that holds the programs",
        ) from error


async def _install(prefix: Path, packages: Sequence[str]) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    cache = cache_directory()
    records = await solve(
        ["conda-forge"],
        packages,
        gateway=Gateway(cache_dir=cache / "repodata"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, target_prefix=prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":  # PREFIX [PACKAGE]...
    try:
        asyncio.run(_install(Path(sys.argv[1]), sys.argv[2:] or PACKAGES))
    except Exception as failure:
        sys.exit(describe(failure))
    # Rattler's threads may still call into Python while it shuts down, which aborts the process.
    os._exit(0)
