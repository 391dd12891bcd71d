"""The one protocol behind which the local directory and S3 look the same."""

from collections.abc import AsyncGenerator, Callable
from datetime import datetime
from typing import Protocol

from coordinator.backends.spool import Spool
from coordinator.config.repositories import RepositoryConfig, StoreName
from coordinator.config.s3 import S3Place
from coordinator.core.names import AGE_SUFFIX, snapshot_of
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import N, Note
from coordinator.repository.sidecars import Stamp


class Notes(Protocol):
    """A store's notes, by kind and label. Unlike copies, they may be replaced."""

    async def all(self, kind: type[N]) -> dict[str, N]: ...

    async def get(self, kind: type[N], label: str) -> N | None: ...

    async def put(self, label: str, note: Note) -> None: ...

    async def delete(self, kind: type[Note], label: str) -> None: ...


class Blobs(Protocol):
    """Larger objects among the sidecars, by their whole names. Each appears whole or not at all."""

    async def sizes(self, prefix: str) -> dict[str, int]:
        """By the rest of each name."""

    async def read(self, name: str) -> bytes: ...

    async def write(self, name: str, content: bytes) -> None: ...

    async def delete(self, name: str) -> None: ...


class Repository(Protocol):
    """Every call ends in bounded time without progress, and raises only `CoordinatorError`s."""

    config: RepositoryConfig

    @property
    def name(self) -> StoreName: ...

    @property
    def shared(self) -> bool: ...

    @property
    def place(self) -> S3Place | None: ...

    @property
    def notes(self) -> Notes: ...

    @property
    def blobs(self) -> Blobs: ...

    def now(self) -> datetime:
        """Our time, or the store's if it has shown ours to be far off."""

    def location(self, name: str) -> str:
        """The `file://` or `s3://` address that a copy of this name has or would have."""

    async def list(self) -> list[Copy]:
        """The direct children that are named like snapshots, oldest first. May be stale."""

    async def stat(self, name: str) -> Copy | None:
        """That very copy, now. None only if the store says it is absent; a refusal raises."""

    async def put(
        self, name: str, spool: Spool, stamp: Stamp, on_progress: Callable[[int], None] | None = None
    ) -> Copy:
        """Follow the spool; once it is sealed, write the sidecar, then make the copy appear, durably.

        If the spool fails or the call is cancelled, no copy appears. If the name holds the same bytes,
        that is an earlier try, and success; other bytes raise `NameTakenError` and stay as they are.
        `on_progress` gets the number of bytes stored so far.
        """

    def read(self, name: str) -> AsyncGenerator[bytes, None]:
        """The stored bytes, in chunks. Raises `NotFoundError` for an absent copy."""

    async def delete(self, name: str) -> None:
        """Remove the copy, then its sidecar. An absent copy is no error."""

    async def clear_remains(self, name: str, round_id: str = "") -> None:
        """Remove what an interrupted delete, or that round's interrupted put, left of a copy.

        Never a copy.
        """

    async def sweep(self, before: datetime) -> None:
        """The same for all names, where the remains are older than `before`."""

    async def close(self) -> None: ...


async def copies_of(store: Repository, name: str) -> list[Copy]:
    """A snapshot's copies in one store, by either form of its name."""
    snapshot = snapshot_of(name)
    forms = [snapshot, snapshot + AGE_SUFFIX] if store.shared else [snapshot]
    return [copy for form in forms if (copy := await store.stat(form))]
