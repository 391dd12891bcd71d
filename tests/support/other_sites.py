"""The places of the contract tests in a mounted directory and SeaweedFS. See `site` in `stores.py`."""

import errno
import fcntl
import os
from types import SimpleNamespace

import pytest

from coordinator.backends.mount_guard import MARKER_PREFIX
from coordinator.config.directory import DirectoryOptions
from coordinator.config.repositories import RepositoryConfig
from coordinator.repository.storage import RemoteStore
from coordinator.rig.seaweedfs import SeaweedFS

PARAMS = ["mounted", "mounted-without-links", pytest.param("seaweedfs", marks=pytest.mark.providers)]
_SEAWEEDFS = pytest.StashKey()


def seaweedfs(request):
    """Return this worker's SeaweedFS. It starts on first use, and runs until the tests end."""
    config = request.config
    if _SEAWEEDFS not in config.stash:
        server = SeaweedFS(request.getfixturevalue("tmp_path_factory").mktemp("seaweedfs"))
        config.add_cleanup(server.close)
        config.stash[_SEAWEEDFS] = server
    return config.stash[_SEAWEEDFS].start()


def directory_store(directory, state=None, **options):
    """Open a directory destination named "nfs"."""
    options = DirectoryOptions(directory, "nfs", state_directory=state, **options)
    return RemoteStore(options, RepositoryConfig("nfs"), "k3s")


def files_in(directory):
    """Return the content of every file in a directory destination but its marker, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {str(p.relative_to(directory)): p.read_bytes() for p in paths if MARKER_PREFIX not in p.name}


def refuse_links_and_locks(monkeypatch):
    """Make every file system of this process answer as some SMB shares do."""

    def refuse(*_args, **_options):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)


def make(request, tmp_path, make_s3):
    if request.param == "seaweedfs":
        bucket = (server := seaweedfs(request)).create_bucket()
        return SimpleNamespace(
            open=lambda: make_s3(server, bucket),
            plant=lambda name, data: server.client.put_object(Bucket=bucket, Key=f"prod/{name}", Body=data),
            files=lambda: {k.removeprefix("prod/"): server.read(bucket, k) for k in server.keys(bucket)},
        )
    (root := tmp_path / "share").mkdir()
    if request.param == "mounted-without-links":
        refuse_links_and_locks(request.getfixturevalue("monkeypatch"))

    def plant(name, content):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)

    return SimpleNamespace(open=lambda: directory_store(root), plant=plant, files=lambda: files_in(root))
