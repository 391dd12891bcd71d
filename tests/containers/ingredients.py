"""Downloads what the Docker engine and the images are built from, since the engine has no network."""

import hashlib
import shlex
import shutil
import sys

from coordinator.rig import binaries, process
from tests.released.versions import ROOT

ENGINE_PACKAGES = ("docker.io", "containerd", "runc", "tini")
BASE_PACKAGES = "python3,python3-venv,python-is-python3,libstdc++6"
NODE_PACKAGES = "systemd containerd runc containernetworking-plugins iproute2 iptables openssl"


def cached(name, recipe, make):
    """A directory that `make` fills once for each recipe."""
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]
    directory = binaries.cache_directory() / f"{name}-{digest}"

    def fill():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        make(directory)

    binaries.fill_once(directory, f"{name}.lock", fill)
    return directory


def download(*command):
    return process.run(command, env=binaries.download_environment(), timeout=1200).stdout.strip()


def engine_programs():
    """Debian's Docker, unpacked. Installing it would start a daemon that changes the machine's firewall."""

    def make(directory):
        download(
            "env", "-C", directory, "apt-get", "-o", "APT::Sandbox::User=root", "download", *ENGINE_PACKAGES
        )
        for package in directory.glob("*.deb"):
            process.run(["dpkg-deb", "--extract", package, directory])
            package.unlink()

    return cached("docker", ENGINE_PACKAGES, make) / "usr"


def root_file_systems():
    """base.tar replaces python:3.11-slim. node.tar is the same with what a Kubernetes node needs."""

    def make(directory):
        uris = process.run(["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]).stdout
        mirror = min(uri for uri in uris.split() if uri.rstrip("/").endswith("/debian"))
        download(
            "mmdebstrap",
            "--variant=essential",
            f"--include=passwd,{BASE_PACKAGES}",
            "--dpkgopt=force-unsafe-io",
            "--dpkgopt=path-exclude=/usr/share/doc/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*",
            "--dpkgopt=path-exclude=/usr/share/man/*",
            '--aptopt=Acquire::Check-Valid-Until "false"',
            '--customize-hook=tar -C "$1" --one-file-system --exclude=./var/*/apt '
            f"-cf {shlex.quote(str(directory / 'base.tar'))} .",
            '--customize-hook=APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get -o DPkg::Chroot-Directory="$1" '
            f"install --yes {NODE_PACKAGES}",
            "bookworm",
            directory / "node.tar",
            mirror,
        )

    return cached("debian", (BASE_PACKAGES, NODE_PACKAGES), make)


def wheels():
    """What docs/deploy.md has air-gapped users download, and the rig's packages."""

    def make(directory):
        pip = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--quiet",
            "--only-binary=:all:",
            "--python-version=3.11",
        ]
        download(
            *pip, "--dest", directory, "--constraint", ROOT / "requirements.lock", "hatchling", f"{ROOT}[rig]"
        )

    return cached("wheels", (ROOT / "requirements.lock").read_text(), make)
