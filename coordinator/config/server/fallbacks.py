"""Replaces the server's values that cannot be used, so that each stops only the part that needs it.

k3s starts with many values that fail later, or that only Go can use. No replacement may delete more than the
value would have, or send data anywhere else. A bad value in this program's own settings is left for
validation to refuse.
"""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from coordinator.config.fields import ETCD_TLS_SETTINGS, Fields, schedule_of
from coordinator.config.files import require_small_file
from coordinator.config.layers import S3_KEYS, Layer, RawValue, Unreadable
from coordinator.config.model import validation_messages
from coordinator.config.problems import Part, SettingProblem
from coordinator.config.server.settings import PREFIX_BESIDE_K3S
from coordinator.config.timezone import system_zone
from coordinator.config.values import as_switch
from coordinator.core.errors import UsageError, describe

_SCHEDULE = "etcd-snapshot-schedule-cron"


@dataclass(frozen=True)
class _Fallback:
    effect: str
    stops: Part | None = None
    value: Any = None  # None leaves the setting at its default.


_DEFAULT = _Fallback("the default applies")
_NO_S3 = _Fallback("nothing is sent to S3 or read from it", "s3")
_NO_SAVES = _Fallback("no snapshot can be taken", "saves")
_NO_DIRECTORY = _Fallback("no snapshot can be taken or deleted", "directory")
_FALLBACKS = {
    _SCHEDULE: _Fallback("no snapshots are scheduled", "schedule", "off"),
    "etcd-snapshot-retention": _Fallback("it counts as 0, which keeps every snapshot", "retention", "0"),
    "etcd-s3-retention": _Fallback("it counts as 0, which keeps every S3 copy", "retention", "0"),
    "etcd-snapshot-name": _Fallback(f"the prefix is {PREFIX_BESIDE_K3S!r}", value=PREFIX_BESIDE_K3S),
    "etcd-snapshot-compress": _Fallback("snapshots are not compressed"),
    "etcd-snapshot-reconcile-interval": _DEFAULT,
    "etcd-snapshot-dir": _NO_DIRECTORY,
    "data-dir": _NO_DIRECTORY,
    "node-name": _Fallback("the host's name is used"),
    "etcd-arg": _Fallback("drills and rescue start etcd without it"),
    "encryption-config": _Fallback("undelete may be unable to open objects that are encrypted at rest"),
    "etcd-s3": _Fallback(_NO_S3.effect, "s3", "true"),
    "etcd-s3-timeout": _DEFAULT,
    "etcd-s3-bucket-lookup-type": _DEFAULT,
}


def with_fallbacks(given: Layer, own: Layer) -> tuple[dict[str, RawValue], list[SettingProblem]]:
    """Replace each unusable value that came from the k3s or RKE2 server with a safe fallback. Blocking.

    `given` holds all the merged settings. Those that are also in `own` were given to this program directly,
    and are left for validation to judge. Return the new settings, and the problems to report.
    """
    usable = {name: item if name in own else _as_go_reads(name, item) for name, item in given.items()}
    problems: list[SettingProblem] = []
    uses_s3 = True
    with contextlib.suppress(UsageError):
        uses_s3 = "etcd-s3" not in own or as_switch(own["etcd-s3"].value)

    def replace(name: str, origin: str, cause: str) -> None:
        is_s3 = name.startswith("etcd-s3")
        fallback = _FALLBACKS.get(name, _NO_S3 if is_s3 else _NO_SAVES)
        item = usable.pop(name, None)
        value = _usable_arguments(item.value) if item and name == "etcd-arg" else fallback.value
        if value:
            usable[name] = RawValue(value, origin)
        if uses_s3 or not is_s3:
            remedy = _remedy(name, origin, item.value if item else None)
            problems.append(SettingProblem(name, origin, cause, fallback.effect, remedy, fallback.stops))

    for name, cause in _bad_values({name: item for name, item in usable.items() if name not in own}).items():
        replace(name, usable[name].origin, cause)
    for name, origin, cause in list(_bad_combinations(usable, own, {problem.stops for problem in problems})):
        replace(name, origin, cause)
    return usable, problems


def _as_go_reads(name: str, item: RawValue) -> RawValue:
    """Normalize a value that k3s accepts but that this program's validation would refuse.

    The cases are a retention count in hex, octal or binary, and an S3 folder that contains `..`.
    """
    text = item.value.strip() if isinstance(item.value, str) else ""
    if name.endswith("-retention") and re.fullmatch(r"(?i)0(x[0-9a-f]{1,15}|o[0-7]{1,20}|b[01]{1,62})", text):
        return RawValue(str(int(text, 0)), item.origin)
    if name == "etcd-s3-folder" and ".." in text.split("/"):
        return RawValue(posixpath.normpath(text), item.origin)
    return item


def _bad_values(inherited: Layer) -> dict[str, str]:
    """Validate each setting `inherited` from the server separately. Map each bad one's name to the cause."""
    causes = {
        name: item.value.reason for name, item in inherited.items() if isinstance(item.value, Unreadable)
    }
    try:
        Fields.model_validate({name: item.value for name, item in inherited.items() if name not in causes})
    except ValidationError as invalid:
        causes |= dict(validation_messages(invalid))
    if _SCHEDULE in causes:
        system_zone()  # Raises if the fault is in our own TZ variable.
    if "etcd-arg" in causes:
        causes["etcd-arg"] = "an item is not of the form key=value"
    proxy = inherited.get("etcd-s3-proxy")
    if "etcd-s3-proxy" in causes and proxy and str(proxy.value).lower().startswith("socks"):
        causes["etcd-s3-proxy"] = "SOCKS proxies are not supported, only HTTP and HTTPS ones"
    for name in ("etcd-s3-endpoint-ca", *ETCD_TLS_SETTINGS):
        text = str(inherited[name].value) if name in inherited and name not in causes else ""
        for path in text.split() if name == "etcd-s3-endpoint-ca" else [text]:
            try:
                require_small_file(Path(path))
            except OSError as error:
                causes[name] = f"cannot read {path}: {describe(error)}"
    if "encryption-config" in inherited and "encryption-config" not in causes:
        path = inherited["encryption-config"].value
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            causes["encryption-config"] = f"{path} cannot be read here"
    return causes


def _bad_combinations(given: Layer, own: Layer, stopped: set[Part | None]) -> Iterator[tuple[str, str, str]]:
    """Find the server's settings that conflict with other settings, such as a certificate without its key.

    Yield the name, origin and cause of each. `stopped` holds the parts of the program that other bad values
    have already turned off. If S3 is among them, missing S3 keys and a missing bucket are not reported.
    """
    inherited = {name: item for name, item in given.items() if name not in own}
    for name, partner in (("etcd-cert", "etcd-key"), ("etcd-key", "etcd-cert")):
        if name in inherited and partner not in given:
            yield name, inherited[name].origin, f"{partner} is missing"
    if "s3" not in stopped:
        for name, partner in (S3_KEYS[:2], S3_KEYS[1::-1]):
            if name in inherited and partner not in given and f"{partner}-file" not in given:
                yield partner, inherited[name].origin, f"it is missing, although {name} is set"
        has_bucket = "etcd-s3-bucket" in given or "etcd-s3-config-secret" in given
        if "etcd-s3" in inherited and as_switch(inherited["etcd-s3"].value) and not has_bucket:
            yield "etcd-s3-bucket", inherited["etcd-s3"].origin, "it is missing, although etcd-s3 is true"
    pair = ("etcd-s3-insecure", "etcd-s3-endpoint")
    if all(name in given for name in pair) and (blamed := next((n for n in pair if n in inherited), None)):
        with contextlib.suppress(UsageError):
            insecure, endpoint = (given[name].value for name in pair)
            if as_switch(insecure) and str(endpoint).strip().lower().startswith("https://"):
                cause = "etcd-s3-insecure means plain HTTP, but etcd-s3-endpoint says https"
                yield blamed, inherited[blamed].origin, cause


def _usable_arguments(value: Any) -> list[str]:
    items = value if isinstance(value, list) else []
    return [item for item in items if isinstance(item, str) and item.isprintable()]


def _remedy(name: str, origin: str, value: Any) -> str:
    in_secret = origin.startswith("Secret ")
    where = "in that Secret" if in_secret else "in the server's settings and restart the server"
    if name == _SCHEDULE and isinstance(value, str):
        meant = value.replace("\\", "").strip("'\" ")
        with contextlib.suppress(UsageError):
            schedule_of(meant)
            return (
                f"the server cannot read it either, so write it as {meant!r} {where}, "
                f"or give this program --{name} {meant!r}"
            )
    if name == "etcd-s3-proxy":
        return f"give this program its own {name}: an http:// or https:// URL, or 'none' to connect directly"
    if name in S3_KEYS:
        return f"correct it {where}, or give this program {S3_KEYS[0]}-file and {S3_KEYS[1]}-file"
    if name == "etcd-endpoints" and isinstance(value, Unreadable):
        return "give this program its own etcd-endpoints, or sqlite-file if the server runs on SQLite"
    if isinstance(value, Unreadable) or name == "encryption-config":
        return f"give this program its own {name}"
    return f"correct it {where}, or give this program its own {name}"
