"""Formats sizes and ages for people. The results are rounded, so JSON and k3s's columns do not use them."""

from datetime import datetime, timedelta

# The least number of seconds that is shown in a unit, the unit's length, and its name.
_UNITS = ((2 * 86400, 86400, "d"), (2 * 3600, 3600, "h"), (60, 60, "min"))


def readable_size(size: float) -> str:
    """Format a number of bytes like `512 B`, `3.4 MiB` or `1.25 GiB`."""
    for unit in ("B", "KiB", "MiB"):
        if round(size, 1) < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 2):g} GiB"


def readable_span(span: timedelta) -> str:
    """Format a length of time in one unit, rounded down, like `45 s`, `90 min`, `30 h` or `12 d`."""
    seconds = abs(span.total_seconds())
    length, unit = next(((length, unit) for least, length, unit in _UNITS if seconds >= least), (1, "s"))
    return f"{seconds // length:.0f} {unit}"


def readable_age(time: datetime, now: datetime) -> str:
    """Say how far `time` is from `now`, like `5 min ago`, `just now` or `in 6 d`."""
    if abs(time - now) < timedelta(minutes=1):
        return "within a minute" if time > now else "just now"
    return f"in {readable_span(time - now)}" if time > now else f"{readable_span(now - time)} ago"
