"""The recovery kit: the files that a control-plane host needs and etcd lacks, and its format.

A kit is a tar archive. Its first member, `kit.json`, is the `KitManifest`. The host's files follow below
`files/`, under their absolute paths. This module does no I/O, and knows nothing of encryption or stores.
"""

import io
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, Field

from coordinator.core.errors import DamagedError
from coordinator.core.names import ClusterKind

_MANIFEST, _FILES = "kit.json", "files"

# What a path in the kit is for. Other files have no role, and are put back all the same.
Role = Literal[
    "token", "encryption-config", "server-config", "server-data", "coordinator-config", "coordinator-unit"
]


class KitMember(BaseModel):
    """A voting member of etcd when the kit was made."""

    name: str
    node: str
    peer_urls: list[str]


class KitManifest(BaseModel):
    """What a kit says about its host and its cluster. Empty values were not known."""

    version: int = 1
    kind: ClusterKind
    node: str
    address: str = Field("", description="The host's address, as the other control-plane hosts reach it.")
    cluster_uid: str = ""
    kubernetes_version: str = ""
    distribution_version: str = ""
    etcd_version: str = ""
    members: list[KitMember] = Field(default_factory=list)
    paths: dict[Role, str] = Field(default_factory=dict)
    server_arguments: list[str] = Field(
        default_factory=list, description="The flags of k3s or RKE2 after 'server'. They may hold secrets."
    )
    under_rancher: bool = False
    missing: list[str] = Field(default_factory=list, description="What a recovery needs, and the kit lacks.")


@dataclass(frozen=True)
class KitEntry:
    """One file, directory or symbolic link of the host."""

    type: Literal["file", "directory", "link"]
    mode: int
    uid: int = 0
    gid: int = 0
    content: bytes = field(default=b"", repr=False)
    target: str = ""  # Of a link, as the host has it.


@dataclass(frozen=True)
class Kit:
    """A kit in the clear. It exists only in memory."""

    manifest: KitManifest = field(repr=False)
    entries: Mapping[str, KitEntry]  # By absolute path on the host.

    def read(self, path: str) -> bytes | None:
        """Return a file's content, or None if the kit has no such file."""
        entry = self.entries.get(path)
        return entry.content if entry and entry.type == "file" else None

    def read_role(self, role: Role) -> bytes | None:
        """Return the content of the file that has this role, or None."""
        return self.read(self.manifest.paths.get(role, ""))


_TYPES = {"file": tarfile.REGTYPE, "directory": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}


def pack(kit: Kit) -> bytes:
    """Return the kit's archive. It holds no times, so equal kits give equal bytes."""
    manifest = KitEntry("file", 0o600, content=kit.manifest.model_dump_json(indent=2).encode())
    members = {_MANIFEST: manifest} | {_FILES + path: kit.entries[path] for path in sorted(kit.entries)}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, entry in members.items():
            info = tarfile.TarInfo(name)
            info.type, info.mode, info.uid, info.gid = _TYPES[entry.type], entry.mode, entry.uid, entry.gid
            info.size, info.linkname = len(entry.content), entry.target
            tar.addfile(info, io.BytesIO(entry.content))
    return archive.getvalue()


def unpack(archive: bytes) -> Kit:
    """Parse a kit's archive. Raises `DamagedError` if it is none."""
    entries = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
            for info in tar:
                file = tar.extractfile(info) if info.isfile() else None
                entries[info.name] = KitEntry(
                    "directory" if info.isdir() else "link" if info.issym() else "file",
                    info.mode,
                    info.uid,
                    info.gid,
                    file.read() if file else b"",
                    info.linkname,
                )
        manifest = KitManifest.model_validate_json(entries.pop(_MANIFEST).content)
    except (tarfile.TarError, KeyError, ValueError):
        raise DamagedError("it is not a recovery kit") from None
    return Kit(manifest, {name.removeprefix(_FILES): entry for name, entry in entries.items()})
