"""Builds the bundle: one archive with the coordinator, a Python and etcd's programs, for a bare Linux host.

Python comes from conda-forge, the packages from requirements.lock, and etcd from the pinned Go modules. The
bundle is for the processor of the machine that builds it. It prints the archive's path.
"""

import argparse
import asyncio
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from rattler import Gateway, VirtualPackage, VirtualPackageOverrides, install, solve

from coordinator.core.errors import CoordinatorError
from coordinator.rig import binaries, etcd_builds

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NAME = PROJECT["name"]
PYTHON = "3.11"
GLIBC_MINOR = 28  # That of RHEL 8. Ubuntu 20.04, Debian 10 and SLES 15 SP3 have it too, or a later one.
DEFAULT_ETCD = "3.6"  # The version that bin/etcdctl and its like lead to.
# gRPC needs libstdc++, which a bare host may lack.
CONDA_PACKAGES = (f"python {PYTHON}.*", "libstdcxx", "ca-certificates")
# Only these parts of those packages are taken. The rest is for compilers and terminals.
LIBRARIES = ("bz2", "crypto", "expat", "ffi", "gcc_s", "lzma", "nsl", "sqlite3", "ssl", "stdc++", "uuid", "z")
KEPT = (
    "bin/python3*",
    f"lib/python{PYTHON}",
    "ssl/cacert.pem",
    *(f"lib/lib{name}.so*" for name in LIBRARIES),
)
LEFT_OUT = shutil.ignore_patterns(
    *("__pycache__", "config-3*", "ensurepip", "idlelib", "lib2to3", "test", "tkinter", "turtle*"),
    *("_crypt.*", "_curses*", "_test*", "_tkinter.*", "readline.*"),
)


def run(*command: str | Path) -> None:
    subprocess.run(command, env=binaries.download_environment(), stdout=sys.stderr, check=True, timeout=1800)


async def add_python(bundle: Path, scratch: Path) -> None:
    """Install Python, with the licences of its packages."""
    cache, prefix, target = binaries.cache_directory(), scratch / "python", bundle / "python"
    os.environ["CONDA_OVERRIDE_GLIBC"] = f"2.{GLIBC_MINOR}"
    records = await solve(
        ["conda-forge"],
        CONDA_PACKAGES,
        gateway=Gateway(cache_dir=cache / "repodata"),
        virtual_packages=VirtualPackage.detect(VirtualPackageOverrides.from_env()),
    )
    # Some libraries have their place compiled in. It must be one that only root can write to on a host.
    usual_place = Path("/opt", NAME, "python")
    await install(
        records, prefix, cache / "packages", show_progress=False, alternative_target_prefix=usual_place
    )
    for path in (path for pattern in KEPT for path in prefix.glob(pattern) if "config" not in path.name):
        copy = target / path.relative_to(prefix)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, copy, symlinks=True, ignore=LEFT_OUT)
        else:
            shutil.copy(path, copy, follow_symlinks=False)
    for record in records:
        package = record.file_name.removesuffix(".conda").removesuffix(".tar.bz2")
        if (licences := cache / "packages" / package / "info" / "licenses").is_dir():
            shutil.copytree(licences, bundle / "licenses" / package)


def add_packages(bundle: Path) -> None:
    """Install the coordinator and its dependencies, as wheels that run on the oldest supported glibc."""
    python, machine = bundle / "python", platform.machine()
    packages = python / "lib" / f"python{PYTHON}" / "site-packages"
    tags = [f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)] + ["manylinux2014", "manylinux1"]
    run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"),
        *("--only-binary=:all:", f"--python-version={PYTHON}", *(f"--platform={t}_{machine}" for t in tags)),
        *("--target", packages, "--constraint", ROOT / "requirements.lock", ROOT),
    )
    # These name the building machine's paths.
    shutil.rmtree(packages / "bin")
    for origin in packages.glob("*.dist-info/direct_url.json"):
        origin.unlink()
    (python / "bin" / "coordinator").write_text("from coordinator.__main__ import run\n\nrun()\n")
    # The systemd unit cannot write to the bundle, and would compile everything at each start.
    run(python / "bin" / "python3", "-I", "-m", "compileall", "-qqf", "-j0", "-s", bundle, python / "lib")


def add_programs(bundle: Path) -> None:
    """Add the launcher and etcd's programs."""
    (bundle / "bin").mkdir()
    Path(shutil.copy(ROOT / "packaging" / "coordinator.sh", bundle / "bin" / "coordinator")).chmod(0o755)
    for version in etcd_builds.VERSIONS:
        shutil.copytree(etcd_builds.built(version), bundle / "etcd" / version)
        add_go_licences(bundle, etcd_builds.MODULES / version)
    for program in ("etcd", "etcdctl", "etcdutl"):
        (bundle / "bin" / program).symlink_to(f"../etcd/{DEFAULT_ETCD}/{program}")


def add_go_licences(bundle: Path, module: Path) -> None:
    """Add the licences of the Go modules that this module's programs are built from."""
    command = [
        "go",
        "list",
        "-mod=readonly",
        "-deps",
        "-f",
        "{{with .Module}}{{.Path}} {{.Dir}}{{end}}",
        "tool",
    ]
    listed = subprocess.check_output(
        command, cwd=module, env=binaries.download_environment() | {"GOWORK": "off"}, text=True, timeout=1800
    )
    for name, directory in (line.split(" ", 1) for line in set(listed.splitlines())):
        for file in (*Path(directory).glob("LICEN[CS]E*"), *Path(directory).glob("NOTICE*")):
            (bundle / "licenses" / name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, bundle / "licenses" / name / file.name)


def owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """tar keeps owners and modes when root unpacks it, and the builder's must not matter on a host."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"
    member.mode, member.mtime = 0o755 if member.mode & 0o100 else 0o644, int(member.mtime)
    return member


def build(directory: Path) -> Path:
    """Write the archive and its checksum file into `directory`, and return the archive's path."""
    archive = directory / f"{NAME}-{PROJECT['version']}-linux-{platform.machine()}.tar.gz"
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, NAME)
        asyncio.run(add_python(bundle, Path(scratch)))
        add_packages(bundle)
        add_programs(bundle)
        for folder in ("deploy", "docs"):
            shutil.copytree(ROOT / folder, bundle / folder)
        shutil.copy(ROOT / "README.md", bundle)
        run(bundle / "bin" / "coordinator", "--version")
        directory.mkdir(parents=True, exist_ok=True)
        unfinished = archive.with_name(f".{archive.name}.part")
        with tarfile.open(unfinished, "w:gz", compresslevel=5) as tar:
            tar.add(bundle, NAME, filter=owned_by_root)
    with unfinished.replace(archive).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    archive.with_name(f"{archive.name}.sha256").write_text(f"{digest}  {archive.name}\n")
    return archive


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, required=True, help="The directory for the archive.")
    os.environ.update(binaries.download_environment())
    try:
        print(build(parser.parse_args().to), flush=True)
    except (CoordinatorError, subprocess.SubprocessError) as failure:
        sys.exit(str(failure))
    os._exit(0)  # Rattler's threads may still call into Python while it shuts down, which aborts the process.
