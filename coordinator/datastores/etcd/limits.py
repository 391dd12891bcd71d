"""etcd's quota and its alarms."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import aiohttp
from aetcd import rpc
from google.protobuf import text_format

from coordinator.datastores.etcd.member_state import Alarm

DEFAULT_QUOTA = 2 << 30

_ALARMS = {1: "NOSPACE", 2: "CORRUPT"}
_QUOTA_METRIC = b"etcd_server_quota_backend_bytes "
_QUOTA_ARGUMENT = re.compile(r"-*quota-backend-bytes\s*=\s*['\"]?([-+]?[0-9]{1,19})['\"]?")


def alarm_name(number: int) -> str:
    return _ALARMS.get(number, str(number))


def alarms_in(status: Any) -> list[Alarm]:
    """The status lists alarms in protobuf's text format. The Alarm call would need quorum and a log entry."""
    alarms = []
    for line in status.errors:
        with contextlib.suppress(text_format.ParseError):  # Other errors are plain text.
            if (alarm := text_format.Parse(line, rpc.AlarmMember())).alarm:
                alarms.append(Alarm(kind=alarm_name(alarm.alarm), member=f"{alarm.memberID:x}"))
    return alarms


async def reported_quota(connector: aiohttp.BaseConnector, url: str, seconds: float) -> int | None:
    """The quota in etcd's own metrics. 0 if it has none, and None if they cannot be read."""
    with contextlib.suppress(aiohttp.ClientError, OSError, ValueError, OverflowError):
        async with (
            aiohttp.ClientSession(
                connector=connector, timeout=aiohttp.ClientTimeout(total=seconds)
            ) as session,
            session.get(f"{url.rstrip('/')}/metrics", allow_redirects=False) as response,
        ):
            async for line in response.content:
                if line.startswith(_QUOTA_METRIC):
                    return max(0, int(float(line.removeprefix(_QUOTA_METRIC))))
    return None


def configured_quota(etcd_args: Sequence[str]) -> int:
    """The quota that these arguments give etcd. 0 if they turn it off."""
    given = [int(match[1]) for item in etcd_args if (match := _QUOTA_ARGUMENT.fullmatch(item.strip()))]
    return max(0, given[-1]) if given and given[-1] else DEFAULT_QUOTA
