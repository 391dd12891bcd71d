"""The status page: one document, with its style and script inside and nothing to fetch."""

import base64
import hashlib
from datetime import UTC, datetime
from importlib.resources import files

import jinja2

from coordinator.api.plot import lay_out
from coordinator.status.models import Status

_STYLE, _SCRIPT = (
    (files("coordinator.api") / "static" / name).read_text("utf-8") for name in ("status.css", "status.js")
)
_UNITS = ((86400 * 2, 86400, "days"), (3600 * 2, 3600, "hours"), (60, 60, "min"))


def _allow(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; "
    f"style-src {_allow(_STYLE)}; script-src {_allow(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def render(status: Status) -> bytes:
    nodes = sorted({*status.nodes, *(copy.node for round_ in status.rounds for copy in round_.copies)})
    text = _TEMPLATES.get_template("status.html").render(
        status=status, nodes=nodes, plot=lay_out(status.sizes), style=_STYLE, script=_SCRIPT
    )
    return text.encode(errors="replace")


def _relative(time: datetime, now: datetime) -> str:
    seconds = abs((time - now).total_seconds())
    for least, length, unit in _UNITS:
        if seconds >= least:
            amount = f"{seconds // length:.0f} {unit}"
            return f"in {amount}" if time > now else f"{amount} ago"
    return "within a minute" if time > now else "just now"


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 2):g} GiB"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("coordinator.api"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "relative": _relative,
    "size": _size,
    "utc": lambda time: time.astimezone(UTC).strftime("%Y-%m-%d %H:%M"),
    "store": {"local": "Disk", "s3": "S3"}.__getitem__,
}
