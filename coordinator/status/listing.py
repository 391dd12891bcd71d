"""The reply of `coordinator ls` and `GET /v1/snapshots`: every stored copy, in k3s's JSON form."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field

from coordinator.catalog.snapshot_file import HELD_UNTIL, record_of
from coordinator.core.errors import CoordinatorError
from coordinator.core.names import Distribution
from coordinator.core.times import format_time
from coordinator.journal.models import JournalReport
from coordinator.journal.segment_store import report_on
from coordinator.kube.documents import Document
from coordinator.repository.copies import Copy
from coordinator.repository.storage import Storage


@dataclass(frozen=True)
class Listing:
    """The stored copies as `ETCDSnapshotFile` documents, and a report on the journal if there is one."""

    items: list[Document]
    errors: list[str] = field(default_factory=list)  # One for each store that could not be listed.
    journal: JournalReport | None = None

    @classmethod
    def of(
        cls,
        copies: Iterable[Copy],
        distribution: Distribution,
        errors: list[str],
        journal: JournalReport | None = None,
    ) -> "Listing":
        """Build the listing of some copies, oldest first. A held copy gets the `HELD_UNTIL` annotation."""
        items = []
        for copy in sorted(copies, key=lambda copy: (copy.created, copy.name, copy.store)):
            record = record_of(copy, distribution)
            record.meta["name"] = record.key
            if hold := copy.hold:
                until = format_time(hold.until) if hold.until else "released"
                record.meta.setdefault("annotations", {})[HELD_UNTIL] = until
            items.append(record.document)
        return cls(items, errors, journal)

    def document(self) -> Document:
        """Return the listing as a Kubernetes `List`, without its errors."""
        more = {"journal": self.journal.model_dump(mode="json")} if self.journal else {}
        return {"apiVersion": "v1", "kind": "List", "metadata": {}, "items": self.items, **more}


async def list_snapshots(storage: Storage) -> Listing:
    """List every store, and the journal if all of them answer. A store's failure goes into `errors`."""
    copies, errors = await storage.copies()
    try:
        journal = None if errors else await report_on(storage.journal_store, copies)
    except CoordinatorError as error:
        journal, errors = None, [str(error)]
    return await asyncio.to_thread(Listing.of, copies, storage.distribution, errors, journal)
