"""The copies that an instance answers for: it drills them, and its metrics tell of them."""

from coordinator.backup.members.roster import Roster
from coordinator.repository.copies import Copy
from coordinator.repository.notes import list_with_notes
from coordinator.repository.ownership import why_not_ours
from coordinator.repository.repository import Repository


async def own_copies(store: Repository, roster: Roster, node: str, *, per_node: bool) -> list[Copy]:
    def is_own(copy: Copy) -> bool:
        if per_node:
            # Copies of nodes that are gone fall to the first member.
            keeper = (
                copy.taken_from if copy.taken_from in roster.members else min(roster.members, default=node)
            )
            if keeper != (roster.own or node):
                return False
        same_uid = bool(copy.cluster_uid) and copy.cluster_uid == roster.cluster.uid
        return same_uid or why_not_ours(copy, copy.taken_from, roster.cluster) is None

    return [copy for copy in await list_with_notes(store) if not store.shared or is_own(copy)]
