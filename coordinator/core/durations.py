"""Parses and formats durations in Go's syntax, which k3s's settings use, extended by days and weeks."""

import re
from datetime import timedelta
from fractions import Fraction

from coordinator.core.errors import UsageError

_SECOND = 10**9
_NANOSECONDS = {
    "w": 7 * 86400 * _SECOND,
    "d": 86400 * _SECOND,
    "h": 3600 * _SECOND,
    "m": 60 * _SECOND,
    "s": _SECOND,
    "ms": 10**6,
    "us": 1000,
    "\N{MICRO SIGN}s": 1000,
    "\N{GREEK SMALL LETTER MU}s": 1000,
    "ns": 1,
}
_LONGEST = 2**63 - 1  # Go's limit, in nanoseconds
_MAX_CHARACTERS = 100
_TERM = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(sorted(_NANOSECONDS, key=len)[::-1])})")
_DURATION = re.compile(rf"\+?(?:0|(?:{_TERM.pattern})+)")
_EXAMPLE = "such as 500ms, 90s, 1h30m or 7d"


def parse_duration(text: str) -> timedelta:
    """Parse a duration such as `1h30m` or `7d`. Raise `UsageError` if it is invalid or negative.

    A day is always 24 hours. The result is rounded up to a microsecond, so only zero gives zero.
    """
    text = text.strip()
    if len(text) > _MAX_CHARACTERS:
        raise UsageError(f"a duration has at most {_MAX_CHARACTERS} characters", f"write one {_EXAMPLE}")
    if text.startswith("-"):
        raise UsageError(f"the duration {text!r} is negative", f"write one {_EXAMPLE}")
    if not _DURATION.fullmatch(text):
        raise UsageError(
            f"{text!r} is not a duration", f"give each number a unit (ms, s, m, h, d or w), {_EXAMPLE}"
        )
    nanoseconds = sum(Fraction(number) * _NANOSECONDS[unit] for number, unit in _TERM.findall(text))
    if nanoseconds > _LONGEST:
        raise UsageError(f"the duration {text!r} is over the limit of 292 years", f"write one {_EXAMPLE}")
    return timedelta(microseconds=-(-nanoseconds // 1000))


def format_duration(d: timedelta) -> str:
    """Format a duration like `1d2h30m`. `parse_duration` reads the result back, unless it is negative."""
    if d < timedelta(0):
        return "-" + format_duration(-d)
    rest = d // timedelta(microseconds=1) * 1000
    text = ""
    for unit in ("d", "h", "m", "s", "ms", "us"):
        count, rest = divmod(rest, _NANOSECONDS[unit])
        if count:
            text += f"{count}{unit}"
    return text or "0s"
