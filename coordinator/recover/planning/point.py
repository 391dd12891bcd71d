"""Chooses the point of a recovery, and loads it."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from coordinator.core import names
from coordinator.core.age import AgeKeys
from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.core.times import Moment, format_time_ms, from_milliseconds, now
from coordinator.datastores.bbolt.summary import Summary
from coordinator.datastores.etcd.members import Member
from coordinator.host.kit import Kit
from coordinator.journal.segment_store import replay
from coordinator.journal.windows import Window, revision_of, window_for
from coordinator.repository.copies import Copy, same_snapshot
from coordinator.restore import loading
from coordinator.restore.decryption import NoKeyError
from coordinator.restore.find import LATEST, find
from coordinator.restore.older_versions import naming_older_versions
from coordinator.restore.output_files import DraftFile
from coordinator.restore.point_in_time import Journals, load_point
from coordinator.restore.sources import Stores

_SECOND = timedelta(seconds=1)  # The time in a snapshot's name is cut to this.


@dataclass(frozen=True)
class LoadedPoint:
    """A point that has been loaded and whose pages were checked."""

    loaded: loading.LoadedSnapshot
    time: datetime | None  # None for a file that neither its name nor a sidecar dates.

    @property
    def summary(self) -> Summary:
        assert self.loaded.summary
        return self.loaded.summary

    @property
    def copy(self) -> Copy | None:
        """The snapshot, or the journal's base."""
        return self.loaded.source.copy

    @property
    def etcd_cluster_id(self) -> str:
        return self.copy.origin.etcd_cluster_id if self.copy and self.copy.origin else ""


@dataclass(frozen=True)
class PointLoader:
    """Loads points from the stores. `command` is the user's, for the advice to add --as-of."""

    stores: Stores
    keys: AgeKeys
    command: str = ""
    on_progress: loading.OnProgress | None = None
    before_reading: loading.BeforeReading | None = None

    async def named(
        self, snapshot: str, moment: Moment | None, draft: DraftFile, *, skip_hash_check: bool = False
    ) -> LoadedPoint:
        """Load the point that a user's SNAPSHOT and --at-time or --at-revision name, as `restore` does."""
        async with naming_older_versions(snapshot, self.stores, self.command, moment) as newer:
            loaded = await load_point(
                snapshot,
                moment,
                self.stores,
                self.keys,
                draft,
                self.on_progress,
                self.before_reading,
                skip_hash_check=skip_hash_check,
                before_older=newer.before_older,
            )
        if not moment:
            await newer.after_loading(loaded.source, passed_over=bool(loaded.passed_over))
        return LoadedPoint(loaded, (moment and moment.time) or await self._time_of(loaded, moment))

    async def newest(self, draft: DraftFile) -> LoadedPoint:
        """Load the journal's end, or the newest snapshot if that is newer or there is no journal.

        Raises `UsageError` if the newest backups are of an emptied cluster, or of several clusters.
        """
        async with naming_older_versions(LATEST, self.stores, self.command):
            try:
                copy = (await find(LATEST, self.stores))[0].copy
            except UsageError as error:
                if end := await self._end_before_wipe():
                    raise UsageError(
                        error.cause, f"{error.remedy}: --at-time {format_time_ms(end)}"
                    ) from error
                raise
            assert copy
            with _offering_instead(copy):
                known = (await Journals.open(self.stores)).windows
        window, passed_over = window_for(Moment(), known, now()) if known else None, []
        if not window or is_newer(copy, window):
            point = await self.named(LATEST, None, draft)
            # A damaged snapshot gives way to an older one, which the journal may go beyond.
            if not (window and point.copy) or is_newer(point.copy, window):
                return point
            copy, passed_over = point.copy, point.loaded.passed_over
        with _offering_instead(copy):
            point = await self.named(LATEST, Moment(), draft)
        point.loaded.passed_over[:0] = passed_over
        base = point.loaded.rolled_from
        assert base and point.copy
        if base.revision > point.summary.revision:  # It holds more than its sidecar could know.
            return await self.named(point.copy.location, None, draft)
        if base.cluster_uid and point.summary.cluster_uid != base.cluster_uid:
            raise UsageError(
                "the cluster looks emptied: at the journal's end, its kube-system namespace is gone",
                f"give --at-time with a time before that, or name the snapshot {point.copy.name}",
            )
        return point

    async def _end_before_wipe(self) -> datetime | None:
        """Return the last time that the journal has of a cluster that has since been emptied, if it was."""
        with contextlib.suppress(CoordinatorError):
            journals = await Journals.open(self.stores, by_time=True)
            lost = next((one.lineage.lost for one in journals.readers if one.lineage), None)
            before = {copy.location for copy in lost.copies} if lost else set()
            ends = (one.end for one in journals.windows if all(base.location in before for base in one.bases))
            return max(ends, default=None)
        return None

    async def _time_of(self, loaded: loading.LoadedSnapshot, moment: Moment | None) -> datetime | None:
        """Return when a snapshot was taken, or when the journal saw the point's revision."""
        source, window = loaded.source, loaded.window
        taken = source.copy.created if source.copy else names.time_in_name(source.location.rpartition("/")[2])
        if not (window and loaded.journal and moment):
            return taken
        if moment.revision is None:
            return window.end
        if moment.revision > window.span.after:
            with contextlib.suppress(CoordinatorError):  # The base may have made that segment needless.
                first, last = moment.revision - 1, moment.revision
                [revision] = await replay(loaded.journal, window.segments, first, last, self.keys, list)
                return from_milliseconds(revision.seen)
        return taken


@contextlib.contextmanager
def _offering_instead(copy: Copy) -> Iterator[None]:
    """Add to an error about the journal that the user may name the snapshot, which lacks its changes."""
    try:
        yield
    except NoKeyError:
        raise  # The snapshot needs a key too.
    except CoordinatorError as error:
        instead = f"to do without the journal's changes, name the snapshot {copy.name}"
        CoordinatorError.__init__(error, error.cause, "; ".join(filter(None, [error.remedy, instead])))
        raise


def members_at(point: LoadedPoint, kits: Iterable[tuple[datetime, Kit]]) -> list[Member]:
    """Return etcd's members at the point, without ids. `kits` have their times, and the newest comes first.

    The journal does not record members, so a kit from between its base and the point knows better.
    """
    stored = point.summary.members
    if point.loaded.window and point.copy and point.time:
        client_urls = {one.name: tuple(one.client_urls) for one in stored}
        for time, kit in kits:
            if point.copy.created < time <= point.time and (listed := kit.manifest.members):
                return [
                    Member(0, m.name, client_urls.get(m.name, ()), False, tuple(m.peer_urls)) for m in listed
                ]
    return [Member(0, m.name, tuple(m.client_urls), m.learner, tuple(m.peer_urls)) for m in stored]


def is_newer(copy: Copy, window: Window) -> bool:
    """Whether a snapshot holds changes that the journal's newest window lacks."""
    if any(same_snapshot(copy, base) for base in window.bases):
        return False
    timeline = window.span.stretch
    same_etcd = copy.origin is not None and copy.origin.etcd_cluster_id == timeline.etcd_id
    same_history = same_etcd and copy.created + _SECOND > from_milliseconds(timeline.started)
    return copy.created > window.end or (same_history and revision_of(copy) > window.span.last)
