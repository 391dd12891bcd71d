"""The recovery kit: the files that a control-plane host needs and etcd lacks, and its format.

A kit is a tar archive. Its first member, `kit.json`, is the `KitManifest`. The host's files follow below
`files/`, under their absolute paths. This module does no I/O, and knows nothing of encryption or stores.
"""

import io
import json
import posixpath
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field, field_validator

from coordinator.core.errors import DamagedError, UnsupportedFormatError
from coordinator.core.names import ClusterKind

VERSION = 1
MAX_ARCHIVE_BYTES = 32 << 20
MAX_ENTRIES = 2000
MAX_PATH_LENGTH = 1024
MAX_LINKS = 40  # In a row, as in Linux.

MANIFEST_NAME = "kit.json"
_FILES = "files"
_FILE_TIME = 946_684_800  # The year 2000, for every member. GNU tar warns of a time of 0.

# What a path in the kit is for. Other files have no role, and are put back all the same.
Role = Literal[
    "token",
    "encryption-config",
    "server-config",
    "server-data",
    "server-unit",
    "kubelet-config",
    "coordinator-config",
    "coordinator-unit",
]


class KitMember(BaseModel):
    """A voting member of etcd when the kit was made."""

    name: str
    node: str
    peer_urls: list[str]


class KitManifest(BaseModel):
    """What a kit says about its host and its cluster. Empty values were not known."""

    version: int = VERSION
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
    arguments_from: Literal["unit", "node", ""] = Field("", description="The source of server_arguments.")
    under_rancher: bool = False
    coordinator_files: list[str] = Field(default_factory=list, description="Those that only it needs.")
    missing: list[str] = Field(default_factory=list, description="What a recovery needs, and the kit lacks.")
    kms_providers: list[str] = Field(default_factory=list, description="Their keys can be in no kit.")
    left_out: list[str] = Field(default_factory=list, description="What else could not be taken.")

    @field_validator("paths", mode="before")
    @classmethod
    def _known_roles(cls, paths: Any) -> Any:
        """Drop the roles that a later release has added."""
        if not isinstance(paths, dict):
            return paths
        return {role: path for role, path in paths.items() if role in get_args(Role)}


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
        """Return a file's content, or None if the kit has no such file. Links in the kit are followed."""
        return read_entry(self.entries, path)

    def read_role(self, role: Role) -> bytes | None:
        """Return the content of the file that has this role, or None."""
        return self.read(self.manifest.paths.get(role, ""))


def link_destination(path: str, target: str) -> str:
    """Return the absolute path to which the link at `path` leads. It never lies above the root."""
    return plain_path(posixpath.join(posixpath.dirname(path), target))


def plain_path(path: str) -> str:
    """Return an absolute path without `.`, `..` and repeated slashes."""
    return posixpath.normpath("/" + path.lstrip("/"))


def is_valid_path(path: str) -> bool:
    """Whether a kit can have an entry with this path."""
    return path == plain_path(path) != "/" and path.isprintable() and len(path) <= MAX_PATH_LENGTH


def read_entry(entries: Mapping[str, KitEntry], path: str) -> bytes | None:
    """Return the content of the file among `entries` to which `path` leads, or None."""
    for _ in range(MAX_LINKS):
        entry = entries.get(path)
        if entry is None or entry.type != "link":
            return entry.content if entry and entry.type == "file" else None
        path = link_destination(path, entry.target)
    return None


_TYPES = {"file": tarfile.REGTYPE, "directory": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}


def manifest_entry(kit: Kit) -> KitEntry:
    """Return the kit's manifest as a file."""
    return KitEntry("file", 0o600, content=kit.manifest.model_dump_json(indent=2).encode())


def pack(kit: Kit) -> bytes:
    """Return the kit's archive. It holds no file's time, so equal kits give equal bytes."""
    members = {
        MANIFEST_NAME: manifest_entry(kit),
        _FILES: KitEntry("directory", 0o700),  # So that a plain `tar x` keeps other users out.
        **{_FILES + path: kit.entries[path] for path in sorted(kit.entries)},
    }
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", encoding="utf-8") as tar:
        for name, entry in members.items():
            info = tarfile.TarInfo(name)
            info.type, info.mode, info.uid, info.gid = _TYPES[entry.type], entry.mode, entry.uid, entry.gid
            info.size, info.linkname, info.mtime = len(entry.content), entry.target, _FILE_TIME
            tar.addfile(info, io.BytesIO(entry.content))
    return archive.getvalue()


def unpack(archive: bytes) -> Kit:
    """Parse a kit's archive. No error quotes its content.

    Anyone who knows the public key can make an archive, so nothing in it is trusted. In the result every
    path is absolute and plain, no entry lies below a link or a file, and no file has a set-id bit.

    Raises `UnsupportedFormatError` for a kit of a later release, and `DamagedError` for all else.
    """
    if len(archive) > MAX_ARCHIVE_BYTES:
        raise DamagedError(f"it is larger than {MAX_ARCHIVE_BYTES >> 20} MiB, which no recovery kit is")
    entries: dict[str, KitEntry] = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:", encoding="utf-8") as tar:
            members = iter(tar)
            first = next(members, None)
            if first is None or first.name != MANIFEST_NAME:
                raise DamagedError("it is not a recovery kit")
            manifest = _parse_manifest(_entry(tar, first).content)
            for count, info in enumerate(members):
                path = info.name.removeprefix(_FILES)
                if count > MAX_ENTRIES:
                    raise DamagedError(f"it has more than {MAX_ENTRIES} files, which no recovery kit has")
                if info.name == _FILES:
                    continue
                if path == info.name or not is_valid_path(path) or path in entries:
                    raise DamagedError("it has a file whose name is repeated, or leads out of the kit")
                entries[path] = _entry(tar, info)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError):
        raise DamagedError("it is not a recovery kit") from None
    parents = {str(parent) for path in entries for parent in PurePosixPath(path).parents}
    if any(entries[parent].type != "directory" for parent in parents & entries.keys()):
        raise DamagedError("it has a file below a link or below another file")
    if not all(map(is_valid_path, manifest.paths.values())):
        raise DamagedError("its manifest has a path that leads out of the kit")
    return Kit(manifest, entries)


def _parse_manifest(content: bytes) -> KitManifest:
    document = json.loads(content)
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise UnsupportedFormatError(
            f"it is a recovery kit of format {version}, and this program reads format {VERSION}",
            "use the release of the coordinator that wrote it, or a later one",
        )
    return KitManifest.model_validate(document)


def _entry(tar: tarfile.TarFile, info: tarfile.TarInfo) -> KitEntry:
    if not all(0 <= number < (1 << 32) - 1 for number in (info.uid, info.gid)):
        raise DamagedError("it has a file with an impossible owner")
    if info.isdir():
        return KitEntry("directory", info.mode & 0o3777, info.uid, info.gid)
    if info.issym() and 0 < len(info.linkname) <= MAX_PATH_LENGTH and info.linkname.isprintable():
        return KitEntry("link", info.mode & 0o777, info.uid, info.gid, target=info.linkname)
    # A sparse file could expand to any size.
    is_plain = info.type == tarfile.REGTYPE and not info.issparse() and 0 <= info.size <= MAX_ARCHIVE_BYTES
    if not (is_plain and (file := tar.extractfile(info))):
        raise DamagedError("it has a member that is no plain file, directory or symbolic link")
    return KitEntry("file", info.mode & 0o777, info.uid, info.gid, file.read())
