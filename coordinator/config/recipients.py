"""The public keys to which S3 copies are encrypted."""

import re
from collections.abc import Iterable
from typing import Any

from coordinator.core.errors import UsageError


def split_recipients(items: Iterable[str]) -> tuple[str, ...]:
    """Commas or lines part them, and spaces too, except within an SSH key."""
    parts = (part.strip() for item in items for part in re.split(r"[,\n]", item))
    recipients = tuple(
        word for part in parts for word in ([part] if part.startswith("ssh-") else part.split())
    )
    for recipient in recipients:
        parse_recipient(recipient)
    return recipients


def parse_recipient(text: str) -> Any:
    import pyrage  # Most installations never need it.

    if "SECRET-KEY" in text.upper():
        raise UsageError("this is a private key", "give its public half, which 'age-keygen -y' prints")
    try:
        return (pyrage.ssh if text.startswith("ssh-") else pyrage.x25519).Recipient.from_str(text)
    except pyrage.RecipientError:
        raise UsageError(
            "expected public keys like age1… or 'ssh-ed25519 AAAA…', separated by commas"
        ) from None
