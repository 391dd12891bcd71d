"""Builds current versions of etcd, etcdutl and etcdctl from source, since conda-forge has only etcd 3.4.

`etcd_modules/<version>` pins etcd's own Go modules and their checksums. To move a pin, edit go.mod there and
run `go mod tidy`. Keep gRPC and protobuf at one version in all of them: Go then compiles those only once.

`python -m coordinator.rig.etcd_builds VERSION...` prints the directory of each version's programs.
"""

import argparse
import hashlib
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.rig import binaries

VERSIONS = ("3.5", "3.6", "3.7")
MODULES = Path(__file__).with_name("etcd_modules")
# The programs are static, so that they run in any image. Without debug data they also build faster.
_ENVIRONMENT = {"CGO_ENABLED": "0", "GOWORK": "off"}
_FLAGS = ("-mod=readonly", "-trimpath", "-buildvcs=false", "-gcflags=all=-dwarf=false", "-ldflags=-s -w")


def built(version: str) -> Path:
    """Build this version of etcd unless it is cached, and return the directory of its programs.

    Of several processes, one builds and the rest wait.
    """
    if version not in VERSIONS:
        raise UsageError(f"etcd {version} is not pinned", f"choose one of {', '.join(VERSIONS)}")
    pins = [(MODULES / version / name).read_bytes() for name in ("go.mod", "go.sum")]
    digest = hashlib.sha256(repr((platform.machine(), _ENVIRONMENT, _FLAGS, pins)).encode()).hexdigest()[:12]
    directory = binaries.cache_directory() / f"etcd-{version}-{digest}"
    binaries.fill_once(directory, "etcd-build.lock", lambda: _build(version, directory / "bin"))
    return directory / "bin"


def _build(version: str, target: Path) -> None:
    remedy = f"or set {binaries.BIN_VARIABLE} to a directory that holds etcd {version}'s programs"
    step = f"build etcd {version}"
    if not (go := shutil.which("go")):
        raise CoordinatorError(f"{step}: go is not on PATH", f"install Go 1.26 or newer, {remedy}")
    print(f"Building etcd {version} into {target}, which takes a few minutes", file=sys.stderr)
    try:
        subprocess.run(
            [go, "build", *_FLAGS, "-o", f"{target}/", "tool"],
            cwd=MODULES / version,
            env=binaries.download_environment() | _ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=binaries.INSTALL_TIMEOUT,
            check=True,
        )
    except subprocess.TimeoutExpired as error:
        raise CoordinatorError(f"{step}: timed out", f"check the network, {remedy}") from error
    except subprocess.CalledProcessError as error:
        lines = [line for line in error.stderr.splitlines() if not line.startswith("go: downloading")]
        cause = f"{step}: {' '.join(lines[-5:])}"
        raise CoordinatorError(cause, f"check Go's version and GOPROXY, {remedy}") from error
    (target / "server").replace(target / "etcd")  # Go names a program after its module.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Build etcd if needed, and print its programs' directory.")
    parser.add_argument("versions", nargs="+", choices=VERSIONS)
    try:
        for wanted in parser.parse_args().versions:
            print(built(wanted))
    except CoordinatorError as failure:
        sys.exit(str(failure))
