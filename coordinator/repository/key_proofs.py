"""The note that a recipient's private key exists: somebody has opened a stored copy with it."""

import hashlib

from pydantic import AwareDatetime

from coordinator.repository.note_types import Note


class KeyProof(Note):
    """Its label is the recipient's fingerprint. It names no copy's label, so it stays when the copy goes."""

    kind = "key-proof"
    recipient: str = ""  # The public key. A damaged note has none, and proves nothing.
    opened: str = ""  # The copy's name.
    time: AwareDatetime | None = None


def public_key(recipient: str) -> str:
    """A recipient in one spelling: an SSH key without its comment, an age key in lower case."""
    return " ".join(recipient.split()[:2]) if recipient.startswith("ssh-") else recipient.strip().lower()


def fingerprint(recipient: str) -> str:
    return hashlib.sha256(public_key(recipient).encode()).hexdigest()[:32]
