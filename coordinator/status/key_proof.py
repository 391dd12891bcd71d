"""Tells whether a copy in an encrypted store has ever been opened with the key of a present recipient.

Encrypting needs only public keys, so nothing else would show that the private ones are lost.
"""

import asyncio
from collections.abc import Collection

from coordinator.config.repositories import where
from coordinator.core.errors import CoordinatorError, TransientError
from coordinator.core.models import Reason
from coordinator.repository.asking import unless_hung
from coordinator.repository.note_types import KeyProof, public_key
from coordinator.repository.repository import Repository
from coordinator.status.metrics import Metrics
from coordinator.status.models import Encryption
from coordinator.status.rebuild import short_key


async def proven_keys(store: Repository) -> frozenset[str]:
    """Return the recipients whose private key is noted to have opened a copy or a kit in the store."""
    return frozenset(proof.recipient for proof in (await store.notes.all(KeyProof)).values())


async def key_state(store: Repository) -> tuple[Encryption, list[Reason]]:
    """Return how far the private keys of a store's age recipients are proven, and any status reason for that.

    A private key is proven once it has decrypted a copy in the store. The reason's level is "problem" if no
    recipient's key is proven, and "note" if only some are.
    """
    if not (recipients := store.config.recipients):
        return "off", []
    proven = await proven_keys(store)
    if not (unproven := [key for key in map(public_key, recipients) if key not in proven]):
        return "proven", []
    listed = ", ".join(map(short_key, unproven))
    command = f"'coordinator verify latest --store {store.name} --depth pages --identity-file KEY'"
    if len(unproven) < len(recipients):
        text = "The private keys of some recipients in encrypt-to have not opened a copy "
        text += f"{where(store.name)} yet: {listed}."
        return "partly-proven", [Reason(level="note", text=text, remedy=f"Run {command} with each of them.")]
    text = f"No encrypted copy is known to have been opened with the private key of {listed}. "
    text += f"If that key is lost, nothing {where(store.name)} can be restored."
    remedy = f"Once a snapshot has been saved with this encrypt-to, run {command} "
    remedy += "on any machine that has the key and may write to the bucket."
    return "unproven", [Reason(level="problem", text=text, remedy=remedy)]


class KeyProofGauge:
    """The metrics on unproven keys. They are polled, since a proof may come from another machine."""

    def __init__(self, stores: Collection[Repository], metrics: Metrics) -> None:
        self._stores = stores
        self._unproven = {store.name: bool(store.config.recipients) for store in stores}
        text = "1 while no recipient's private key has opened a copy in {}, else 0."
        self._any = metrics.gauge("encryption_key_unproven", text.format("an encrypted store"))
        self._each = metrics.gauge("store_key_unproven", text.format("the store"), "store")
        self._export()

    async def measure(self) -> bool:
        """Read the proofs of all stores at once, and set the gauges. One that fails keeps its value.

        Returns False after a transient error, which tells `repeat` to try again soon.
        """
        return all(await asyncio.gather(*map(self._measure, self._stores)))

    async def _measure(self, store: Repository) -> bool:
        try:
            encryption, _ = await unless_hung(store, key_state(store))
        except CoordinatorError as error:  # The job that lists the store reports it.
            return not isinstance(error, TransientError)
        self._unproven[store.name] = encryption == "unproven"
        self._export()
        return True

    def _export(self) -> None:
        self._any.set(any(self._unproven.values()))
        for store, unproven in self._unproven.items():
            self._each.labels(store).set(unproven)
