"""Tells whether a copy in an encrypted store has ever been opened with the key of a present recipient.

Encrypting needs only public keys, so nothing else would show that the private ones are lost.
"""

from collections.abc import Collection

from coordinator.config.repositories import where
from coordinator.core.models import Reason
from coordinator.repository.note_types import KeyProof, public_key
from coordinator.repository.repository import Repository
from coordinator.status.metrics import Metrics


async def key_reasons(store: Repository) -> list[Reason]:
    """Return the status reason for a store's age recipients whose private keys are not proven, if any.

    A private key is proven once it has decrypted a copy in the store. The reason's level is "problem" if no
    recipient's key is proven, and "note" if only some are.
    """
    if not (recipients := store.config.recipients):
        return []
    proven = {proof.recipient for proof in (await store.notes.all(KeyProof)).values()}
    if not (unproven := [key for key in map(public_key, recipients) if key not in proven]):
        return []
    listed = ", ".join(key if len(key) <= 80 else f"{key[:12]}…{key[-24:]}" for key in unproven)
    command = f"'coordinator verify latest --store {store.name} --depth pages --identity-file KEY'"
    if len(unproven) < len(recipients):
        text = f"The private keys of some recipients in encrypt-to have not opened a copy yet: {listed}."
        return [Reason(level="note", text=text, remedy=f"Run {command} with each of them.")]
    text = f"No encrypted copy is known to have been opened with the private key of {listed}. "
    text += f"If that key is lost, nothing {where(store.name)} can be restored."
    remedy = f"Once a snapshot has been saved with this encrypt-to, run {command} "
    remedy += "on any machine that has the key and may write to the bucket."
    return [Reason(level="problem", text=text, remedy=remedy)]


class KeyProofGauge:
    """The metric `encryption_key_unproven`. It is polled, since a proof may come from another machine."""

    def __init__(self, stores: Collection[Repository], metrics: Metrics) -> None:
        self._stores = stores
        text = "1 while no recipient's private key has opened a copy in an encrypted store, else 0."
        self._gauge = metrics.gauge("encryption_key_unproven", text)
        self._gauge.set(any(store.config.recipients for store in stores))

    async def measure(self) -> bool:
        """Read the proofs and set the gauge. Returns True, which tells `repeat` that no retry is needed."""
        reasons = [reason for store in self._stores for reason in await key_reasons(store)]
        self._gauge.set(any(reason.level == "problem" for reason in reasons))
        return True
