"""Looks in a versioned bucket for copies that somebody else has lately overwritten or wiped out.

It is the part of `status.hidden_copies` that needs neither the cluster's retention nor every sidecar.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from coordinator.backends.object_versions import NULL_VERSION
from coordinator.backends.s3.backend import S3Backend
from coordinator.core import names
from coordinator.core.errors import CoordinatorError, PermanentError
from coordinator.core.models import Reason
from coordinator.core.threads import in_thread
from coordinator.core.times import format_time
from coordinator.repository import sidecars
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Removal, note_name
from coordinator.restore.version_history import announced, lifetimes
from coordinator.status.fleet.listing import Folder
from coordinator.status.hidden_copies import REPORTED_FOR, Loss, unexplained_losses

SEARCH_SECONDS = 20.0
_MOST_SIDECARS = 5  # Read to tell whether the lost copies were the coordinator's.
_REMEDY = "Run 'coordinator status' on that cluster, which gives the --as-of command. See docs/stolen-key.md."


@dataclass
class HiddenSearch:
    """Searches the folders of one bucket. One without versions costs one listing."""

    backend: S3Backend

    async def reasons(self, folder: Folder, read: Sequence[Copy]) -> list[Reason]:
        """Return a problem if the folder hides copies. `read` are the present ones whose sidecar was read."""
        try:
            async with asyncio.timeout(SEARCH_SECONDS):
                losses = await self._search(folder, read)
        except PermanentError:  # The key need not have the right, nor the store the feature.
            return []
        except (CoordinatorError, TimeoutError):
            text = "The search for overwritten or deleted copies did not end."
            return [Reason(level="note", text=text, remedy="Ask again, or run 'coordinator check' there.")]
        if not losses:
            return []
        how = " or ".join(sorted({"overwritten" if loss.overwritten else "deleted" for loss in losses}))
        text = (
            f"Copies in this folder that were {how} since {format_time(min(loss.time for loss in losses))}, "
            f"not by the coordinator, and are now only old versions, which may expire: {len(losses)}."
        )
        return [Reason(level="problem", text=text, remedy=_REMEDY)]

    async def _search(self, folder: Folder, read: Sequence[Copy]) -> list[Loss]:
        versions_in, metadata = self.backend.versions_by_name, folder.metadata_prefix
        listed = dict(await versions_in(folder.prefix, names.is_snapshot_name))
        if any(copy.datastore == "sqlite" for copy in read):
            listed |= await versions_in(f"{folder.prefix}{names.UNLISTED_DIRECTORY}/", names.is_snapshot_name)
        if all(version.id == NULL_VERSION for versions in listed.values() for version in versions):
            return []
        history = await in_thread(lifetimes, listed, await versions_in(metadata, listed.__contains__))
        if not any(one.end and folder.time - one.end.time < REPORTED_FOR for one in history):
            return []
        # Listed last, since an announcement is written before its deletes.
        is_announced = announced(await versions_in(metadata + note_name(Removal, "")))
        sound = folder.copies.keys() - {copy.name for copy in read if copy.damaged or not copy.origin}
        losses = [
            loss
            for loss in await in_thread(
                unexplained_losses, history, listed, sound, is_announced, None, folder.time
            )
            if folder.time - loss.time < REPORTED_FOR
            and (loss.overwritten or not (loss.like_pruning or loss.may_have_expired))
        ]
        for lost in (loss.lifetime for loss in losses[:_MOST_SIDECARS]):
            assert lost.sidecar
            found = await self.backend.get(metadata + lost.name, sidecars.MAX_SIDECAR_BYTES, lost.sidecar.id)
            if found and sidecars.is_ours(sidecars.decode_sidecar(found.content)):
                return losses
        return []
