"""Reading a kubeconfig within limits. The Kubernetes library would read any file whole, on the event loop."""

import errno
import os
from pathlib import Path
from typing import Any

from coordinator.config.files import read_small_file, require_small_file
from coordinator.config.yamlfile import load_yaml

_MAX_BYTES = 4 << 20  # An operator's own file can hold the certificates of hundreds of clusters.
_SECTIONS = {"clusters": "cluster", "contexts": "context", "users": "user"}
FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


def read_kubeconfig(paths: Path) -> dict[str, Any]:
    """Return the document, with absolute paths to the files that it names. Blocking.

    Several files may be joined by colons, as in $KUBECONFIG. The first entry of each name counts.
    """
    files = [Path(part).expanduser() for part in str(paths).split(os.pathsep) if part]
    merged: dict[str, Any] = {}
    entries: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    for file in [file for file in files if file.exists()] or [paths]:
        document = load_yaml(read_small_file(file, _MAX_BYTES))
        merged |= document
        for section, kind in _SECTIONS.items():
            for entry in document.get(section) or []:
                details = entry.get(kind) or {}
                named = {key: str(file.parent / details[key]) for key in FILE_KEYS if details.get(key)}
                if "/" in (plugin := details.get("exec") or {}).get("command", ""):
                    plugin["command"] = str(file.absolute().parent / plugin["command"])
                entries[section].setdefault(entry["name"], entry | {kind: details | named})
    merged |= {section: list(named.values()) for section, named in entries.items()}
    for kind in ("cluster", "user"):
        _require_small_files(current_entry(merged, kind))
    return merged


def current_entry(document: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return the "context", "cluster" or "user" that is in use, or an empty one."""
    name = (
        document.get("current-context") if kind == "context" else current_entry(document, "context").get(kind)
    )
    return next((entry[kind] for entry in document[f"{kind}s"] if entry["name"] == name), {})


def _require_small_files(details: dict[str, Any]) -> None:
    for key in FILE_KEYS:
        try:
            if details.get(key):
                require_small_file(Path(details[key]))
        except OSError as error:
            raise OSError(errno.EINVAL, f"its {key} is {details[key]}, and {error.strerror}") from None
