"""Merges a k3s or RKE2 server's config.yaml, its drop-ins and its flags, by the server's own rules."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coordinator.config.files import MAX_FILE_BYTES
from coordinator.config.layers import S3_KEYS, Layer, RawValue
from coordinator.config.values import FALSE_WORDS, TRUE_WORDS
from coordinator.config.yamlfile import read_server_pairs
from coordinator.core.errors import UsageError, WarningText, describe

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
    *("datastore-endpoint", "datastore-cafile", "datastore-certfile", "datastore-keyfile"),
    *("server", "kube-apiserver-arg", "cluster-cidr", "service-cidr", "cluster-domain"),
)
# The spellings of `k3s etcd-snapshot`, which reads the same files. The server itself skips them.
# Its `dir` and its retentions are left out: they are meant for manual snapshots, and would move or prune
# the scheduled ones.
ALIASES = {
    "snapshot-compress": "etcd-snapshot-compress",
    "etcd-token": "token",
    **{key.removeprefix("etcd-"): key for key in ("etcd-s3", "etcd-s3-config-secret", *S3_OPTIONS)},
}
_LISTS = ("etcd-arg", "kube-apiserver-arg", "cluster-cidr", "service-cidr")
_SWITCHES = (
    *("with-node-id", "etcd-disable-snapshots", "etcd-snapshot-compress"),
    *("etcd-s3", "etcd-s3-skip-ssl-verify", "etcd-s3-insecure"),
)
_ENCRYPTION_ARGUMENT = "encryption-provider-config"
_SHORT = {"d": "data-dir", "t": "token", "c": "config", "s": "server"}


def config_files(path: Path) -> list[Path]:
    """Return config.yaml and its drop-ins, as far as they exist, in the order in which they are applied."""
    folder = Path(f"{path}.d")
    try:
        entries = sorted(folder.iterdir()) if folder.is_dir() else []
        drop_ins = [file for file in entries if file.name.lower().endswith((".yaml", ".yml"))]
        files = [file for file in (path, *drop_ins) if file.is_file()]
        size = sum(file.stat().st_size for file in files if file != path)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {describe(error)}", "run as root") from None
    if size > MAX_FILE_BYTES:
        raise UsageError(
            f"the files in {folder} are larger than 1 MiB together", "move out what is no setting"
        )
    return files


def read_config(path: Path) -> dict[str, RawValue]:
    """Return the merged settings of the server's files.

    A later key replaces an earlier one; `key+` appends.
    """
    return read_config_with_warnings(path)[0]


def read_config_with_warnings(path: Path) -> tuple[dict[str, RawValue], list[str]]:
    """Like `read_config`, but also return warnings about the files.

    A key in `ALIASES`, such as `s3-bucket`, is returned as written. `from_aliases` translates it.
    """
    merged: dict[str, RawValue] = {}
    warnings: list[str] = []
    for file in config_files(path):
        pairs, has_more = read_server_pairs(file)
        if has_more:
            warnings.append(
                WarningText(
                    f"{file} has a second YAML document, which the server and this program both ignore",
                    "remove the '---' before it",
                )
            )
        for written, value, _ in pairs:
            key = written.removesuffix("+")
            if (key := _SHORT.get(key, key)) not in KEYS and key not in ALIASES:
                continue
            if written.endswith("+") and key in merged:
                merged[key] = _extended(merged[key], value, str(file))
            elif value is None or value == "" or value == []:
                merged.pop(key, None)
            else:
                merged[key] = RawValue(value, str(file))
    # The server turns a list into repeated flags, of which the last counts.
    for key, item in merged.items():
        if isinstance(item.value, list) and key not in _LISTS:
            merged[key] = RawValue(item.value[-1], item.origin)
    return merged, warnings


def read_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the flags that this program uses from a k3s or RKE2 server's command line, by name.

    The arguments may come from the Node's `node-args` annotation. That splits `--a=b` into `--a` and `b` even
    for a boolean flag, so a boolean flag takes the next argument as its value if that is a word for true or
    false.
    """
    # A Node's annotation includes the config files as they were when the server started. If the flag below
    # is absent there, the server still takes snapshots, even if the files have since turned them off.
    flags: dict[str, Any] = {"etcd-disable-snapshots": "false"} if "server" in arguments[:1] else {}
    remaining = list(reversed(arguments))
    while remaining:
        argument = remaining.pop()
        key, equals, value = argument.lstrip("-").partition("=")
        key = _SHORT.get(key, key)
        # The value of `--kubelet-arg --config=FILE` is another program's flag, so it is taken and dropped.
        if not argument.startswith("-") or not (key in (*KEYS, "config") or key.endswith("-arg")):
            continue
        if not equals and key in _SWITCHES:
            has_value = remaining and remaining[-1].lower() in TRUE_WORDS + FALSE_WORDS
            value = remaining.pop() if has_value else "true"
        elif not equals:
            if not remaining:
                break
            value = remaining.pop()
        if key == "kube-apiserver-arg" and _ENCRYPTION_ARGUMENT not in value:
            continue  # The flags are kept on disk, and the API server's others may hold secrets.
        if key in _LISTS:
            flags.setdefault(key, []).append(value)
        elif key in (*KEYS, "config"):
            flags[key] = value
    return flags


def with_flags(config: dict[str, RawValue], flags: dict[str, Any], origin: str) -> dict[str, RawValue]:
    """Apply the server's flags to the settings from its files.

    Flags replace single values and extend lists. A flag whose value the server has redacted changes nothing.
    """
    merged = dict(config)
    for key, value in flags.items():
        if key in _LISTS and key in merged:
            # The annotation repeats what the files gave.
            if more := [item for item in value if item not in _as_list(merged[key].value)]:
                merged[key] = _extended(merged[key], more, origin)
        elif key == S3_KEYS[2] and key in merged:
            continue  # It must match the files' keys, which may have rotated since the server started.
        elif value == "":
            merged.pop(key, None)
        elif key in KEYS and value != REDACTED and (key not in merged or merged[key].value != value):
            merged[key] = RawValue(value, origin)
    return merged


def from_aliases(config: Layer, own: Layer) -> dict[str, RawValue]:
    """Translate the alias keys in the server's `config`, such as `s3-bucket` to `etcd-s3-bucket`.

    The aliases are the flag names of the `k3s etcd-snapshot` command. One is ignored if its regular key is
    set too. All S3 aliases are ignored if `config`, or this program's `own` settings, have any `etcd-s3`
    key.
    """
    # Copies must stay where the server or our own settings put them, so those are never mixed with these.
    has_s3 = any(key.startswith("etcd-s3") for key in (*config, *own))
    return {
        key: RawValue(config[alias].value, f"{config[alias].origin} (as {alias})")
        for alias, key in ALIASES.items()
        if alias in config and key not in config and not (has_s3 and key.startswith("etcd-s3"))
    }


def encryption_config(config: Layer) -> RawValue | None:
    """Return the EncryptionConfiguration that kube-apiserver-arg names, if it does."""
    pairs = (text.lstrip("-").partition("=") for text in texts_of(config, "kube-apiserver-arg"))
    paths = [value for name, _, value in pairs if name == _ENCRYPTION_ARGUMENT and value]
    return RawValue(paths[-1], config["kube-apiserver-arg"].origin) if paths else None


def texts_of(config: Layer, key: str) -> list[str]:
    """Return the items of a repeatable setting, without those that are not text."""
    items = _as_list(config[key].value) if key in config else []
    return [item.strip() for item in items if isinstance(item, str)]


def _extended(earlier: RawValue, more: Any, origin: str) -> RawValue:
    origins = earlier.origin if earlier.origin.endswith(origin) else f"{earlier.origin}, {origin}"
    return RawValue(_as_list(earlier.value) + _as_list(more), origins)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
