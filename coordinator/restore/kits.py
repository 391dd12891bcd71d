"""Finds the recovery kits that belong to a point in time, and opens them."""

from collections.abc import Iterable
from datetime import datetime

from coordinator.core.age import AgeKeys, decrypt_bytes
from coordinator.core.errors import UsageError
from coordinator.core.threads import in_thread
from coordinator.host.kit import Kit, unpack
from coordinator.repository.asking import ask_each
from coordinator.repository.kits import StoredKit, list_kits
from coordinator.restore.sources import Stores


async def all_kits(stores: Stores) -> list[StoredKit]:
    """List the kits of every store that answers. A kit appears once for each store that holds it."""
    answers = await ask_each(stores.values(), list_kits)
    return [kit for kits in answers.results.values() for kit in kits]


def kits_for(
    kits: Iterable[StoredKit], cluster_uid: str, time: datetime, token_hashes: Iterable[str] = ()
) -> dict[str, list[StoredKit]]:
    """Return, for each node, its kits that may fit a cluster's state at `time`, the likeliest first.

    That is the last kit from before `time`, then the later ones, then the earlier ones.
    """
    tokens, by_node = set(token_hashes), dict[str, list[StoredKit]]()
    for kit in sorted(kits, key=lambda kit: kit.note.time):
        same_cluster = len({cluster_uid, kit.note.cluster_uid} - {""}) <= 1
        if same_cluster and (not tokens or kit.note.token_hash in {*tokens, ""}):
            by_node.setdefault(kit.note.node, []).append(kit)

    def ranked(own: list[StoredKit]) -> list[StoredKit]:
        earlier = [kit for kit in reversed(own) if kit.note.time <= time]
        current = [kit for kit in earlier if kit.label == earlier[0].label]
        return [*current, *(kit for kit in own if kit.note.time > time), *earlier[len(current) :]]

    return {node: ranked(own) for node, own in by_node.items()}


async def open_kit(stored: StoredKit, keys: AgeKeys) -> Kit:
    """Download, decrypt and parse a kit."""
    archive = await in_thread(decrypt_bytes, await stored.read(), keys)
    if archive is None:
        raise UsageError(f"no key in identity-file opens {stored.location}", "add its age key to that file")
    return await in_thread(unpack, archive)
