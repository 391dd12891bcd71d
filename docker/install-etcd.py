"""Puts etcd, etcdctl and etcdutl into one directory for each minor version, while the image is built.

Each minor version comes from the first of these: a directory of programs in the offline folder, such as 3.6/;
one of etcd's release archives in that folder; a download, which is checked against the release's SHA256SUMS.
The link `default` leads to the version that was named last if it replaces another, or else to the first.
"""

import argparse
import hashlib
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

PROGRAMS = ("etcd", "etcdctl", "etcdutl")
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
TIMEOUT_SECONDS = 60


def download(releases: str, version: str, directory: Path) -> Path:
    archive, sums = directory / f"etcd-v{version}-linux-{ARCHITECTURE}.tar.gz", directory / "SHA256SUMS"
    for file in (archive, sums):
        try:
            url = f"{releases.rstrip('/')}/v{version}/{file.name}"
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as reply, file.open("wb") as out:
                shutil.copyfileobj(reply, out)
        except (OSError, ValueError) as error:
            sys.exit(
                f"cannot download {file.name} of etcd {version}: {error}. Put {archive.name} into "
                "docker/offline/etcd, or name a mirror in the build argument ETCD_RELEASES."
            )
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    if [digest, archive.name] not in [line.split() for line in sums.read_text().splitlines()]:
        sys.exit(
            f"{archive.name} does not match the release's SHA256SUMS. Check ETCD_RELEASES, and build again."
        )
    return archive


def unpack(archive: Path, target: Path) -> None:
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                name = Path(member.name).name
                if name in PROGRAMS and member.isfile():
                    (target / name).write_bytes(tar.extractfile(member).read())
    except (tarfile.TarError, EOFError):
        sys.exit(f"{archive.name} is cut short or no tar archive. Download it again.")


def require_programs(minor: str, target: Path) -> None:
    """A wrong program must fail the build, not a drill or a restore."""
    for name in PROGRAMS:
        program = target / name
        try:
            program.chmod(0o755)
            flag = "--version" if name == "etcd" else "version"
            said = subprocess.run(
                [program, flag], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
            ).stdout
        except OSError as error:
            said = error.strerror
        if not re.search(rf"ersion: {re.escape(minor)}\.", said):
            sys.exit(
                f"{name} of etcd {minor} is missing, or of another version or processor "
                f"({said.strip()[:80]}). Put etcd's {minor} release archive for linux-{ARCHITECTURE} "
                "into docker/offline/etcd."
            )


def install(minor: str, version: str, offline: Path, releases: str, target: Path) -> None:
    pattern = f"etcd-v{minor}.*-linux-{ARCHITECTURE}.tar.gz"
    archives = sorted(offline.glob(pattern), key=lambda file: list(map(int, re.findall(r"\d+", file.name))))
    if (offline / minor).is_dir():
        shutil.copytree(offline / minor, target, symlinks=True)
    else:
        target.mkdir(parents=True)
        named = [archive for archive in archives if archive.name.startswith(f"etcd-v{version}-")]
        with tempfile.TemporaryDirectory() as scratch:
            unpack((named or archives or [download(releases, version, Path(scratch))])[-1], target)
    require_programs(minor, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offline", type=Path, required=True)
    parser.add_argument("--releases", required=True)
    parser.add_argument("--to", type=Path, required=True)
    parser.add_argument("versions")
    arguments = parser.parse_args()

    versions: dict[str, str] = {}
    default = ""
    for version in arguments.versions.replace(",", " ").split():
        if not (match := re.fullmatch(r"v?((3\.\d+)\.\d+\S*)", version)):
            sys.exit(f"{version!r} is no etcd release. Give ETCD_VERSIONS and ETCD_VERSION like 3.6.18.")
        if not versions or match[2] in versions:
            default = match[2]
        versions[match[2]] = match[1]
    if not versions:
        sys.exit("ETCD_VERSIONS is empty. Name at least one release, like 3.6.18.")
    for minor, version in versions.items():
        install(minor, version, arguments.offline, arguments.releases, arguments.to / minor)
    (arguments.to / "default").symlink_to(default)


if __name__ == "__main__":
    main()
