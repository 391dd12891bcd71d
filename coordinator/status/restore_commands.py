"""The `coordinator restore` commands that the status offers for a copy or a point in the journal. No I/O."""

import shlex
from datetime import datetime

from coordinator.config.repositories import StoreName
from coordinator.core.names import AGE_SUFFIX
from coordinator.core.times import format_time_ms
from coordinator.repository.copies import Copy

KEY_FILE = "age-key.txt"  # For the user to replace. The service does not normally have the private key.
_TO_FILE = ("--to", "restored.db")


def for_copy(copy: Copy) -> str:
    """Return the shell command that restores this very copy, or nothing if it is damaged or suspect."""
    if copy.damaged or copy.suspicion:
        return ""
    is_kubeadm = copy.origin is not None and copy.origin.cluster_kind == "kubeadm"
    options = ["--store", copy.store, *(("--to-data-dir", "restored-etcd") if is_kubeadm else _TO_FILE)]
    options += _key_options(copy.name)
    words = [*options, "--", copy.name] if copy.name.startswith("-") else [copy.name, *options]
    return shlex.join(["coordinator", "restore", *words])


def for_point(store: StoreName, time: datetime, base: str) -> str:
    """Return the shell command that restores a time from a store's journal. `base` is its first snapshot."""
    options = ["--at-time", format_time_ms(time), "--store", store, *_TO_FILE, *_key_options(base)]
    return shlex.join(["coordinator", "restore", *options])


def _key_options(name: str) -> list[str]:
    return ["--identity-file", KEY_FILE] if name.endswith(AGE_SUFFIX) else []
