"""Reads the URLs of `notify-url`, and makes one attempt to send a message to one of them.

Apprise runs in a child process. That can be killed when a receiver hangs, keeps the libraries' log lines and
their URLs out of our log, and gives its memory back. The URL reaches it on stdin.
"""

import asyncio
import hashlib
import json
import math
import re
from dataclasses import dataclass, field

from coordinator.config.settings import Settings
from coordinator.core.children import module_process
from coordinator.core.errors import CoordinatorError, TransientError, UsageError, describe
from coordinator.status.notifications.models import Message

MAX_RECEIVERS = 8  # Each has a process of about 50 MiB while it is sent a message.

_CHILD = "coordinator.status.notifications.apprise_child"
_READ_SECONDS = 6.0
_COMMENT = re.compile(r"(^|\s)#.*")  # A "#" inside a URL begins the name of a channel.
_SEPARATOR = re.compile(r"[\s,]+(?=[a-z0-9]+://)", re.IGNORECASE)
_CHECK_RECEIVER = "check that the receiver is up, and that this host or its proxy reaches it"
_FOR_WEBHOOK = "to post JSON to a webhook, write json:// for http://, or jsons:// for https://"
_FOR_SERVICE = (
    "compare it with the form that Apprise documents for that service, such as ntfys://HOST/TOPIC, "
    "or jsons://HOST/PATH for a webhook"
)
_FAILURES = {
    "timeout": ("it gave no answer in time", _CHECK_RECEIVER),
    "unreachable": ("no connection could be made", _CHECK_RECEIVER),
    "tls": ("TLS failed", "check the URL's scheme, and name a private CA's file in SSL_CERT_FILE"),
    "failed": ("Apprise could not send it", "try the URL with Apprise's own command, 'apprise -vv'"),
    "crashed": ("Apprise's process ended without an answer", "check the installation, and the free memory"),
}


@dataclass(frozen=True)
class Receiver:
    """One URL. `name` says where it is set, and stands for it in every message, since the URL is a secret."""

    name: str
    url: str = field(repr=False)

    @property
    def id(self) -> str:
        return hashlib.sha256(self.url.encode(errors="replace")).hexdigest()[:12]


def is_configured(settings: Settings) -> bool:
    return bool(settings.notify_url_file or settings.notify_url.get_secret_value().strip())


async def read_receivers(settings: Settings) -> list[Receiver]:
    """Return the receivers as they are set now. Raise `UsageError` if there are none, or too many."""
    setting = "notify-url-file" if settings.notify_url_file else "notify-url"
    try:
        async with asyncio.timeout(_READ_SECONDS):
            text = await asyncio.to_thread(settings.secret_text, "notify-url")
    except TimeoutError:
        raise UsageError(f"{setting} could not be read in {_READ_SECONDS:g} s", "check its mount") from None
    lines = (_COMMENT.sub("", line).strip(" \t,") for line in text.splitlines())
    urls = [url for line in lines for url in _SEPARATOR.split(line) if url]
    numbers = {url: number for number, url in enumerate(urls, 1)}
    if not 0 < len(numbers) <= MAX_RECEIVERS:
        raise UsageError(f"{setting} holds {len(numbers)} URLs", f"give from 1 to {MAX_RECEIVERS}")
    return [Receiver(f"URL {number} of {setting}", url) for url, number in numbers.items()]


async def send(receiver: Receiver, message: Message | None, seconds: float) -> None:
    """Send the message once, within `seconds`. Without a message, only check the URL, and call nobody.

    Raise `UsageError` if Apprise does not accept the URL, and `TransientError` for any other failure.
    """
    request = {
        "url": receiver.url,
        "message": message.model_dump() if message else None,
        "seconds": math.ceil(seconds) + 1,
    }
    try:
        async with asyncio.timeout(seconds), module_process(_CHILD, quiet=True) as child:
            output, _ = await child.communicate(json.dumps(request).encode() + b"\n")
        answer = json.loads(output)
    except TimeoutError:
        answer = {"result": "timeout"}
    except OSError as error:
        cause = f"Apprise could not be started for {receiver.name}: {describe(error)}"
        raise TransientError(cause, _FAILURES["crashed"][1]) from error
    except ValueError:
        answer = {"result": "crashed"}
    if answer["result"] != "ok":
        raise _error(receiver, answer["result"], answer.get("status", 0))


def _error(receiver: Receiver, result: str, status: int) -> CoordinatorError:
    if result == "invalid":
        remedy = _FOR_WEBHOOK if receiver.url.lower().startswith(("http://", "https://")) else _FOR_SERVICE
        return UsageError(f"{receiver.name} is not a URL that Apprise can use", remedy)
    cause, remedy = _FAILURES[result]
    if result == "failed" and status:
        is_busy = status >= 500 or status == 429
        cause, remedy = f"HTTP {status}", _CHECK_RECEIVER if is_busy else "check the URL and its token"
    return TransientError(f"{receiver.name} did not take the message: {cause}", remedy)
