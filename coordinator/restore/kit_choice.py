"""Turns the arguments of `kit extract` into one recovery kit."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from coordinator.core.age import AgeKeys
from coordinator.core.errors import NotFoundError, UsageError
from coordinator.host.kit import Kit
from coordinator.repository.copies import Copy
from coordinator.repository.kits import StoredKit
from coordinator.restore.find import find
from coordinator.restore.folders import other_folders
from coordinator.restore.kits import all_kits, kits_for, named, open_first
from coordinator.restore.sources import Stores

LIST_REMEDY = "'coordinator kit ls' lists the kits"
_KIT_NAME = re.compile(r"[a-z0-9.-]+-\d+-[0-9a-f]{8}")
_NEWEST = datetime.max.replace(tzinfo=UTC)
# A change of the host's files reaches a kit with some delay, so it may have come before the snapshot.
_SOON = timedelta(minutes=5)


async def no_kits(stores: Stores) -> NotFoundError:
    """Return the error for stores that have answered, and hold no kit."""
    places = " or ".join(store.location("") for store in stores.values())
    remedy = "a coordinator on a control-plane host writes one if recovery-kit-to is set"
    return NotFoundError(f"there is no recovery kit in {places}", await other_folders(stores) or remedy)


async def choose_kit(
    stores: Stores,
    keys: AgeKeys,
    *,
    wanted: str | None,
    node: str | None,
    this_node: str,
    warn: Callable[[str], None],
) -> tuple[StoredKit, Kit]:
    """Open the kit that `wanted` names, or that fits the snapshot that it names, or else the newest.

    Without `node`, it is this host's kit if it has one, else that of the snapshot's node, else the newest.
    """
    if not (kits := await all_kits(stores)):
        raise await no_kits(stores)
    if wanted and (exact := named(kits, wanted)):
        if node and node[:63] != exact[0].note.node[:63]:
            raise UsageError(
                f"the kit {wanted} is of {exact[0].note.node}, and not of {node}", "leave --node out"
            )
        return await open_first(exact, keys, warn)
    if wanted and _KIT_NAME.fullmatch(wanted):
        raise NotFoundError(f"there is no recovery kit {wanted}", LIST_REMEDY)

    if wanted:
        copy = await _snapshot(wanted, stores)
        token = copy.token_hash or (copy.origin.token_hash if copy.origin else "")
        time, cluster, tokens, usual = (
            copy.created,
            copy.stated_uid,
            {token} - {""},
            [this_node, copy.taken_from],
        )
    else:
        own = [kit for kit in kits if kit.note.node == (node or this_node)] or kits
        known = sorted((kit.note for kit in own if kit.note.cluster_uid), key=lambda note: note.time)
        time, cluster, tokens, usual = _NEWEST, known[-1].cluster_uid if known else "", set(), [this_node]
        if any(note.cluster_uid != cluster for note in known):
            warn(f"there are kits of several clusters, and {cluster} has the newest; SNAPSHOT chooses")
    by_node = kits_for(kits, cluster, time, tokens)
    if not by_node:
        raise NotFoundError(f"no recovery kit has the cluster and the token of {wanted}", LIST_REMEDY)
    nodes = ", ".join(sorted(by_node))
    if node and node not in by_node:
        fitting = f" that fits {wanted}" if wanted else ""
        raise NotFoundError(f"{node} has no recovery kit{fitting}", f"give --node one of: {nodes}")
    if not node:
        newest = max(by_node, key=lambda name: by_node[name][0].note.time)
        node = next((name for name in usual if name in by_node), newest)
        if node != this_node and len(by_node) > 1:
            warn(f"each host has its own kit, and this is {node}'s; --node chooses among: {nodes}")
    stored, kit = await open_first(by_node[node], keys, warn, cluster_uid=cluster, token_hashes=tokens)
    soon = [one.label for one in by_node[node] if timedelta() < one.note.time - time <= _SOON]
    if soon and stored.note.time <= time:
        warn(f"the host's files changed around the snapshot's time; if a key is lacking, extract {soon[0]}")
    return stored, kit


async def _snapshot(text: str, stores: Stores) -> Copy:
    sources = await find(text, stores)
    if not sources:
        raise NotFoundError("there is no snapshot", "leave SNAPSHOT out for the newest kit")
    if sources[0].copy is None:
        raise UsageError(
            f"{text} has no sidecar, so its time and its cluster are not known",
            "name a stored snapshot or a kit, or leave SNAPSHOT out for the newest kit",
        )
    return sources[0].copy
