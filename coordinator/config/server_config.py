"""A k3s or RKE2 server's own settings, as it merges them: config.yaml, its drop-ins, then its flags."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coordinator.config.files import MAX_FILE_BYTES
from coordinator.config.given import S3_KEYS, Given
from coordinator.config.yamlfile import read_pairs
from coordinator.model.errors import UsageError, describe

REDACTED = "********"
S3_OPTIONS = tuple(
    f"etcd-s3-{name}"
    for name in (
        *("endpoint", "endpoint-ca", "skip-ssl-verify", "insecure", "bucket", "bucket-lookup-type"),
        *("region", "folder", "proxy", "timeout", "access-key", "secret-key", "session-token"),
    )
)
KEYS = (
    *("data-dir", "node-name", "with-node-id", "token", "token-file", "etcd-arg", "etcd-disable-snapshots"),
    *(f"etcd-snapshot-{name}" for name in ("dir", "name", "schedule-cron", "compress", "retention")),
    *("etcd-snapshot-reconcile-interval", "etcd-s3", "etcd-s3-retention", "etcd-s3-config-secret"),
    *S3_OPTIONS,
)
_SHORT = {"d": "data-dir", "t": "token", "c": "config"}


def config_files(path: Path) -> list[Path]:
    """Those that exist, in the order in which they count."""
    folder = Path(f"{path}.d")
    try:
        entries = sorted(folder.iterdir()) if folder.is_dir() else []
        drop_ins = [file for file in entries if file.name.lower().endswith((".yaml", ".yml"))]
        files = [file for file in (path, *drop_ins) if file.is_file()]
        size = sum(file.stat().st_size for file in files if file != path)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {describe(error)}; run as root") from None
    if size > MAX_FILE_BYTES:
        raise UsageError(f"the files in {folder} are larger than 1 MiB together; move out what is no setting")
    return files


def read_config(path: Path) -> dict[str, Given]:
    """A later key replaces an earlier one, and `key+` appends."""
    merged: dict[str, Given] = {}
    for file in config_files(path):
        for written, value, _ in read_pairs(file):
            key = written.removesuffix("+")
            if (key := _SHORT.get(key, key)) not in KEYS:
                continue
            if written.endswith("+") and key in merged:
                merged[key] = _extended(merged[key], value, str(file))
            elif value is None or value == "" or value == []:
                merged.pop(key, None)
            else:
                merged[key] = Given(value, str(file))
    # The server turns a list into repeated flags, of which the last counts.
    return {
        key: Given(item.value[-1], item.origin)
        if isinstance(item.value, list) and key != "etcd-arg"
        else item
        for key, item in merged.items()
    }


def read_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """The flags that concern us. A Node's annotation splits `--a=b` in two, even for a switch."""
    # They include the files as of the server's start. It goes on taking snapshots despite a later edit.
    flags: dict[str, Any] = {"etcd-disable-snapshots": "false"} if "server" in arguments[:1] else {}
    for before, argument, following in zip(["", *arguments], arguments, [*arguments[1:], "-"], strict=False):
        if before.startswith("--") and before.endswith("-arg"):
            continue  # Another program's flag, as in `--kubelet-arg --config=FILE`.
        key, equals, value = argument.lstrip("-").partition("=")
        key = _SHORT.get(key, key)
        if not argument.startswith("-") or key not in (*KEYS, "config"):
            continue
        if key == "etcd-arg":
            flags[key] = [*flags.get(key, []), value if equals else following]
        else:
            bare = following.startswith("-") and not following[1:].isdigit()
            flags[key] = value if equals else "true" if bare else following
    return flags


def with_flags(config: dict[str, Given], flags: dict[str, Any], origin: str) -> dict[str, Given]:
    """Flags replace single values and extend lists. What the server hid stays as the files have it."""
    merged = dict(config)
    for key, value in flags.items():
        if key == "etcd-arg" and key in merged:
            # The annotation repeats what the files gave.
            if more := [item for item in value if item not in _as_list(merged[key].value)]:
                merged[key] = _extended(merged[key], more, origin)
        elif key == S3_KEYS[2] and key in merged:
            continue  # It must match the files' keys, which may have rotated since the server started.
        elif value == "":
            merged.pop(key, None)
        elif key in KEYS and value != REDACTED and (key not in merged or merged[key].value != value):
            merged[key] = Given(value, origin)
    return merged


def _extended(earlier: Given, more: Any, origin: str) -> Given:
    origins = earlier.origin if earlier.origin.endswith(origin) else f"{earlier.origin}, {origin}"
    return Given(_as_list(earlier.value) + _as_list(more), origins)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
