"""Finds the system's time zone, with its name and its daylight-saving rules."""

import io
import os
import re
import struct
from contextlib import suppress
from datetime import UTC, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo

from coordinator.config.files import read_small_file
from coordinator.core.errors import UsageError, describe

_REMEDY = "set TZ to a name such as Europe/Berlin or UTC"


def system_zone(localtime: Path = Path("/etc/localtime")) -> tzinfo:
    """Return the zone in the TZ variable, else the one in /etc/localtime, else UTC."""
    if "TZ" not in os.environ:
        return _from_file(localtime) if localtime.exists() else UTC
    name = os.environ["TZ"].removeprefix(":")
    if not name:
        return UTC
    if name.startswith("/"):
        return _from_file(Path(name))
    with suppress(KeyError, ValueError, OSError, ImportError, TypeError):
        return ZoneInfo(name)
    if re.match(r"([A-Za-z]{3,}|<[^>]+>)[-+]?[0-9]", name):
        with suppress(ValueError):
            return _from_posix_rule(name)
    raise UsageError(f"the TZ variable holds the unknown time zone {name!r}", _REMEDY)


def _from_file(path: Path) -> tzinfo:
    name = str(path.resolve()).rpartition("/zoneinfo/")[2]
    try:
        return ZoneInfo.from_file(io.BytesIO(read_small_file(path)), key=name)
    except (OSError, ValueError, struct.error) as error:
        raise UsageError(f"cannot read the time zone in {path}: {describe(error)}", _REMEDY) from None


def _from_posix_rule(rule: str) -> tzinfo:
    """Build a zone from a rule like `CET-1CEST,M3.5.0,M10.5.0/3`.

    zoneinfo reads such a rule only as the footer of a TZif file (RFC 8536), so it is wrapped in one.
    """
    no_transitions = struct.pack(">5s15x6l6x4s", b"TZif2", 0, 0, 0, 0, 1, 4, b"UTC")
    return ZoneInfo.from_file(io.BytesIO(no_transitions * 2 + f"\n{rule}\n".encode()), key=rule)
