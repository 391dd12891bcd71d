"""Tells whether a stored copy has ever been opened with the key of one of the present recipients.

Encrypting needs only public keys, so nothing else would show that the private ones are lost.
"""

from collections.abc import Mapping, Sequence

import structlog

from coordinator.config.repositories import StoreName
from coordinator.config.settings import Settings
from coordinator.core.models import Reason
from coordinator.repository.note_types import KeyProof, public_key
from coordinator.repository.repository import Repository
from coordinator.status.metrics import Metrics

log = structlog.get_logger()

_COMMAND = "'coordinator verify latest --store s3 --depth pages --identity-file KEY'"


async def unproven_recipients(recipients: Sequence[str], store: Repository) -> list[str]:
    """The recipients whose key has opened no copy in this store."""
    proven = {proof.recipient for proof in (await store.notes.all(KeyProof)).values()}
    return [recipient for recipient in recipients if public_key(recipient) not in proven]


async def key_reasons(settings: Settings, stores: Mapping[StoreName, Repository]) -> list[Reason]:
    """For the status: a problem while no recipient is proven, and a note while only some are."""
    if not (settings.encrypt_to and "s3" in stores):
        return []
    unproven = await unproven_recipients(settings.encrypt_to, stores["s3"])
    if not unproven:
        return []
    listed = ", ".join(map(_shortened, unproven))
    if len(unproven) < len(settings.encrypt_to):
        text = f"The private keys of some recipients in encrypt-to have not opened a copy yet: {listed}."
        return [Reason(level="note", text=text, remedy=f"Run {_COMMAND} with each of them.")]
    return [
        Reason(
            level="problem",
            text=f"No encrypted copy is known to have been opened with the private key of {listed}. "
            "If that key is lost, nothing in S3 can be restored.",
            remedy=f"Once a snapshot has been saved with this encrypt-to, run {_COMMAND} on any machine that "
            "has the key and may write to the bucket.",
        )
    ]


class KeyProofGauge:
    """Keeps the metric for the alert up to date, since a proof may come from another machine."""

    def __init__(self, settings: Settings, stores: Mapping[StoreName, Repository], metrics: Metrics) -> None:
        self._settings = settings
        self._stores = stores
        self._gauge = metrics.gauge(
            "encryption_key_unproven", "1 while no recipient's private key has opened a copy, else 0."
        )
        self._gauge.set(bool(settings.encrypt_to and "s3" in stores))

    async def measure(self) -> bool:
        """One pass of the upkeep."""
        reasons = await key_reasons(self._settings, self._stores)
        self._gauge.set(any(reason.level == "problem" for reason in reasons))
        return True


def _shortened(recipient: str) -> str:
    key = public_key(recipient)
    return key if len(key) <= 80 else f"{key[:12]}…{key[-24:]}"
