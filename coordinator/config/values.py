"""The types of the settings, such as `Switch` and `Duration`, with parsers for the forms that users write."""

import os
import re
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, SecretStr, TypeAdapter

from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError
from coordinator.core.files import absolute

TRUE_WORDS = ("true", "yes", "on", "1", "t", "y")
FALSE_WORDS = ("false", "no", "off", "0", "f", "n")
_MAX_PATH_BYTES = 4096
_SECRET_NOT_PATH = re.compile(r"[^/]*://|\s*K10[0-9a-f]{64}::")  # A URL, or a token of k3s or RKE2.


def _single(value: Any) -> str:
    if not isinstance(value, str):
        raise UsageError("expected one value, not a list or a mapping")
    return value.strip()


def _text(value: Any) -> str:
    if "\0" in (text := _single(value)):
        raise UsageError("a value cannot hold a NUL character", "remove it")
    try:
        text.encode()
    except UnicodeError:
        raise UsageError("the value is not UTF-8 text", "type it again, in a UTF-8 locale") from None
    return text


def _secret(value: Any) -> str:
    if not (text := _text(value)).isprintable():
        raise UsageError("expected the secret alone, on one line")
    return text


def as_switch(value: Any) -> bool:
    """Parse a boolean such as `true`, `yes` or `off`, or raise `UsageError`."""
    if isinstance(value, bool):
        return value
    word = _text(value).lower()
    if word not in TRUE_WORDS + FALSE_WORDS:
        raise UsageError("expected true or false")
    return word in TRUE_WORDS


def _duration(value: Any) -> timedelta:
    duration = value if isinstance(value, timedelta) else parse_duration(_text(value))
    if duration <= timedelta(0):
        raise UsageError("expected a duration above zero, like 30s or 5m")
    return duration


def _count(count: int) -> int:
    if abs(count) >= 2**63:  # The limit of k3s too.
        raise UsageError("the number is too large", "to keep everything, set the retention to 0")
    return count


def _looks_like_duration(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"([0-9.]{1,20} ?[A-Za-z]{1,7}){1,4}", value.strip()))


def _rounds(value: Any) -> Any:
    if _looks_like_duration(value):
        raise UsageError(
            "expected a number without a unit, since it counts rounds of snapshots and not time",
            "to keep one round for each of 30 days, set keep-daily: 30",
        )
    return value


def _periods(value: Any) -> Any:
    if _looks_like_duration(value):
        raise UsageError("expected a number without a unit", "keep-daily: 30, for example, covers 30 days")
    return value


def _percent(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return TypeAdapter(int).validate_python(value.strip().removesuffix("%"))
    except ValueError:
        raise UsageError("expected a whole number of percent, like 25 or 25%") from None


def _path(value: Any) -> Path:
    path = Path(value if isinstance(value, Path) else _single(value))
    if "\0" in str(path):
        raise UsageError("a path cannot hold a NUL character", "remove it")
    if len(os.fsencode(path)) >= _MAX_PATH_BYTES:
        raise UsageError(f"expected a path, which is shorter than {_MAX_PATH_BYTES} bytes")
    return absolute(path)


def _secret_path(value: Any) -> Path:
    """Refuse a secret in the place of its file's path, since messages and `config` show paths."""
    if isinstance(value, str) and _SECRET_NOT_PATH.match(value):
        raise UsageError(
            "expected the path of a file, not the URL or token that belongs in it",
            "write that to a file, or use the setting of the same name without -file",
        )
    return _path(value)


def _words(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(word for item in items for word in _text(item).replace(",", " ").split())


def _lines(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(line.strip() for item in items for line in _text(item).splitlines() if line.strip())


Text = Annotated[str, BeforeValidator(_text)]
Switch = Annotated[bool, BeforeValidator(as_switch)]
Count = Annotated[int, AfterValidator(_count)]
Rounds = Annotated[Count, BeforeValidator(_rounds)]
Periods = Annotated[Count, BeforeValidator(_periods)]
Percent = Annotated[int, BeforeValidator(_percent)]
Duration = Annotated[timedelta, BeforeValidator(_duration)]
FilePath = Annotated[Path, BeforeValidator(_path)]
SecretPath = Annotated[Path, BeforeValidator(_secret_path)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Lines = Annotated[tuple[str, ...], BeforeValidator(_lines)]
Secret = Annotated[SecretStr, BeforeValidator(_secret)]
Choice = BeforeValidator(lambda value: _text(value).lower())


def split_address(text: str) -> tuple[str, int]:
    """Split `host:port` into host and port. An empty host means every address."""
    try:
        parts = urlsplit("//" + text)
        if parts.port is not None and not parts.path and "@" not in text:
            return parts.hostname or "0.0.0.0", parts.port
    except ValueError:
        pass
    raise UsageError("expected host:port, like 127.0.0.1:9579")


def check_url(text: str) -> str:
    """Return an http(s) URL that has a host and nothing after it, or raise `UsageError`.

    The error does not repeat the text, which may hold a password.
    """
    try:
        parts = urlsplit(text.rstrip("/"))
        plain = not (parts.path or parts.query or parts.fragment or "@" in parts.netloc)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            return parts.geturl()
    except ValueError:
        pass
    raise UsageError("expected a URL like https://host:port, with no user name and no path")


def split_recipients(items: Iterable[str]) -> tuple[str, ...]:
    """Split the values of encrypt-to or recovery-kit-to into single public keys, and validate each.

    Commas and newlines separate keys. So do spaces, except within an SSH key.
    """
    parts = (part.strip() for item in items for part in re.split(r"[,\n]", item))
    recipients = tuple(
        word for part in parts for word in ([part] if part.startswith("ssh-") else part.split())
    )
    for recipient in recipients:
        from coordinator.core.age import parse_recipient  # Most installations never need pyrage.

        parse_recipient(recipient)
    return recipients
