"""Finds the files that flags and configuration files name, and takes them into a recovery kit.

No list of flags stays complete, so a flag's name decides: one that ends like `-file` or `-config` names
an input.
"""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from coordinator.host.kit import plain_path
from coordinator.host.kit_reader import HostReader

ENCRYPTION_FLAG = "encryption-provider-config"

Setting = tuple[str, str]  # A flag's or key's name, and its value.
Locate = Callable[[str], str | None]  # From a path that a program sees to the host's, if it is on the host.

# Other names that end in "key" may hold a secret, which in base64 can start with a slash. That must never be
# reported as a missing file.
_INPUT = re.compile(
    r"(file|config|conf|ca|cert|certificate|authority|(client|tls|etcd)-key|registry|^path)$", re.IGNORECASE
)
_NO_INPUT = re.compile(r"(^|-)(log|pid|lock)[-_]?file$|write-kubeconfig|resolv", re.IGNORECASE)
# These belong to the operating system, or last only until it restarts.
_SYSTEM_PATHS = (
    *("/dev", "/proc", "/sys", "/run", "/var/run", "/var/log", "/bin", "/sbin", "/usr/bin", "/usr/sbin"),
    *(
        "/etc/hosts",
        "/etc/hostname",
        "/etc/resolv.conf",
        "/etc/localtime",
        "/etc/machine-id",
        "/etc/os-release",
    ),
    *("/etc/passwd", "/etc/group", "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/pki/ca-trust/extracted", "/usr/share/zoneinfo"),
)
_PEM = b"-----BEGIN "
_MAX_NESTING = 3  # Such as a flag, an admission configuration, a webhook's kubeconfig and its key.


def flags_in(arguments: Sequence[str]) -> list[Setting]:
    """Return a command line's flags, given as `--a=b` or `--a b`. One without a value has an empty one."""
    flags, remaining = [], list(reversed(arguments))
    while remaining:
        word = remaining.pop()
        name, equals, value = word.lstrip("-").partition("=")
        if word.startswith("-"):
            # The value of `--kubelet-arg --v=2` is another program's flag.
            if not equals and remaining and (name.endswith("-arg") or not remaining[-1].startswith("-")):
                value = remaining.pop()
            flags.append((name, value))
    return flags


def settings_in(document: Any, name: str = "") -> Iterator[Setting]:
    """Yield every text in a YAML document, with the key nearest above it."""
    if isinstance(document, dict):
        for key, value in document.items():
            yield from settings_in(value, str(key))
    elif isinstance(document, list):
        for item in document:
            yield from settings_in(item, name)
    elif isinstance(document, str):
        yield name, document


def through_mounts(mounts: Mapping[str, str], path: str) -> str | None:
    """Translate a path in a container to the host's. `mounts` gives the host's path by mount point."""
    inside = PurePosixPath(plain_path(path))
    for point in (inside, *inside.parents):
        if str(point) in mounts:
            return plain_path(f"{mounts[str(point)]}/{inside.relative_to(point)}")
    return None


def is_system_path(path: str) -> bool:
    """Whether a new host has its own file at this path, which a kit must not replace."""
    return any(PurePosixPath(path).is_relative_to(system) for system in _SYSTEM_PATHS)


def take_named_files(
    reader: HostReader,
    settings: Iterable[Setting],
    locate: Locate = plain_path,
    *,
    needed: bool = True,
    depth: int = 0,
) -> None:
    """Take the input files that `settings` name by absolute paths, and those that these name in turn."""
    for name, value in settings:
        if not (value.startswith("/") and _INPUT.search(name)) or _NO_INPUT.search(name):
            continue
        located = locate(value.strip())
        if located is None or is_system_path(path := reader.on_host(located)) or reader.names_in(path):
            continue
        # A key named `path` may as well hold a URL's path, or a JSON pointer.
        reader.take(path, needed=needed, optional=name == "path")
        if depth < _MAX_NESTING and not reader.peek(path).startswith(_PEM):
            inner = settings_in(reader.document(path))
            take_named_files(reader, inner, locate, needed=needed, depth=depth + 1)


def take_encryption_config(reader: HostReader, path: str) -> None:
    """Take the API server's EncryptionConfiguration."""
    reader.take(path)
    if kms_providers_in(reader.document(path)) is None:
        reader.lacks(path, "it is not an EncryptionConfiguration")


def kms_providers_in(config: Any) -> list[str] | None:
    """Return the names of an EncryptionConfiguration's KMS providers, or None if `config` is none."""
    try:
        providers = [provider for resource in config["resources"] for provider in resource["providers"]]
        return sorted({str(one["kms"].get("name", ""))[:60] for one in providers if one.get("kms")})
    except (LookupError, TypeError, AttributeError):
        return None


def last_value(settings: Iterable[Setting], name: str) -> str:
    """Return the value that counts for a flag, or an empty one."""
    return dict(settings).get(name, "")


def resolved(directory: str, path: str) -> str:
    """Return the absolute form of a path that may be relative to `directory`."""
    return plain_path(posixpath.join(directory, path))
