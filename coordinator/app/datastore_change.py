"""Notices that the k3s server has another datastore than at the service's start, so that it can start over.

That happens when k3s moves from SQLite to etcd, or first starts after the service. Every part of a
coordinator is built for one datastore, so all of them are built anew.
"""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass

import structlog

from coordinator.app.unsupported import fatal_problem, refuse_unsupported
from coordinator.backup.members.problems import MemberProblem
from coordinator.backup.members.server_datastore import (
    Place,
    data_directory,
    is_named_by_user,
    present_datastore,
)
from coordinator.config.fields import ETCD_TLS_SETTINGS
from coordinator.config.server.sqlite import last_written, predates_etcd_restore
from coordinator.config.settings import Configuration, Settings
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, TransientError, UsageError, fields_of
from coordinator.core.models import Reason
from coordinator.datastores.kinds import TRAITS
from coordinator.datastores.live import open_datastore

log = structlog.get_logger()

_ANSWER_SECONDS = 2.0  # For the new datastore. A tick and the status wait for it.


@dataclass(frozen=True)
class Change:
    """What has changed, as a clause, and why the service cannot follow yet, if it cannot."""

    text: str
    obstacle: Exception | None = None


class DatastoreWatch:
    """Compares the server's datastore with that of `settings`. `changed` is set once it can be followed."""

    def __init__(self, settings: Settings) -> None:
        self.changed = asyncio.Event()
        self._settings = settings
        self._disk = disk_at(settings.server_directory)
        self._follows = False
        self._place: Place | None = None
        self._etcd_seen = 0.0  # When the server last had its embedded etcd, as a Unix time.
        self._warned = ""

    async def start(self) -> bool:
        """Begin to watch, unless the user has named the datastore.

        Return whether the server is yet to start, and so to write the certificates that the settings name.
        """
        settings = self._settings
        if is_named_by_user(settings):
            return False
        with contextlib.suppress(CoordinatorError, OSError):
            if await self._disk.run_briefly(lambda: data_directory(settings).is_forbidden):
                return False
            now, place = await self._disk.run_briefly(present_datastore, settings)
            self._follows = True
            # It may have appeared since the settings were read, and then counts as a change.
            if settings.sqlite_file or (place and place[0] == settings.datastore):
                self._place = settings.datastore, settings.sqlite_file
            await self._still_has_etcd()
            are_the_servers = now.cluster is not None and settings.sources.own.keys().isdisjoint(
                ETCD_TLS_SETTINGS
            )
            return self._place is None and are_the_servers
        return False

    async def look(self) -> bool:
        """Set `changed` if there is a change to follow, and return whether it is set. Never raises."""
        try:
            change = None if self.changed.is_set() else await self._change()
        except Exception:  # Each round waits for this, and must go on.
            log.exception("unexpected error in looking for a change of datastore")
            change = None
        obstacle = str(change.obstacle) if change and change.obstacle else ""
        if change and not obstacle:
            log.info(f"{change.text}; starting over")
            self.changed.set()
        elif change and obstacle != self._warned:
            log.warning(f"{change.text}, and the service cannot follow yet", error=obstacle)
        self._warned = obstacle
        return self.changed.is_set()

    async def reasons(self) -> list[Reason]:
        """Report a change that the service has not followed. Following it would cut this reply short."""
        if (change := await self._change()) is None:
            return []
        if change.obstacle:
            cause, remedy = fields_of(change.obstacle)
            text = f"{change.text}, and the service cannot follow: {cause}"
            return [MemberProblem(text, remedy or "run 'coordinator check'").reason]
        remedy = "it follows within a minute, or at the next 'coordinator save'"
        return [MemberProblem(f"{change.text}, and the service has not followed yet", remedy).reason]

    async def _change(self) -> Change | None:
        if not self._follows:
            return None
        try:
            if await self._still_has_etcd():
                return None  # The server prefers that to any setting, so they need not be read.
            new, place = await self._disk.run_briefly(present_datastore, self._settings)
            file = new.settings.sqlite_file
            if (
                file
                and self._etcd_seen
                and await self._disk.run_briefly(last_written, file) < self._etcd_seen
            ):
                return None  # It is left from before, and etcd is being restored.
        except (CoordinatorError, OSError):  # The files may be half written.
            return None
        if new.cluster and new.cluster.no_etcd:
            text = f"the datastore of {new.settings.distribution} has changed"
        elif place in (None, self._place):  # During a restore there is none for a while.
            return None
        else:
            text = f"{new.settings.distribution} now keeps its data in "
            text += str(new.settings.sqlite_file or TRAITS[new.settings.datastore].title)
        try:
            await self._require_usable(new)
        except (CoordinatorError, OSError) as error:
            return Change(text, error)
        return Change(text)

    async def _still_has_etcd(self) -> bool:
        data = data_directory(self._settings)
        if self._place != ("etcd", None) or not await self._disk.run_briefly(lambda: data.has_etcd):
            return False
        self._etcd_seen = time.time()
        return True

    async def _require_usable(self, new: Configuration) -> None:
        """Raise unless the service would start with these settings, and the server has filled the datastore.

        A snapshot from before that would make the cluster look emptied, or hold only a part of it.
        """
        refuse_unsupported(new, "serve")
        if fatal := fatal_problem(new.settings, "serve"):
            raise UsageError(fatal.text, fatal.remedy)
        datastore, former = open_datastore(new.settings), self._settings.sqlite_file
        await datastore.check_settings()
        if former and not await self._disk.run_briefly(os.path.exists, former):
            return  # k3s renames it once it has copied everything.
        traits, remedy = TRAITS[datastore.kind], "wait until the server has started"
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                membership = await datastore.discover()
        except TimeoutError:
            raise TransientError(traits.silent, remedy) from None
        if membership.uid == "":
            cause = f"{traits.noun} has no kube-system namespace yet"
            raise TransientError(cause, f"{remedy}, or restart the coordinator")
        if await self._is_being_copied(membership.uid):
            cause = f"k3s is still copying {former} to etcd, since it has not renamed that file"
            raise TransientError(cause, f"{remedy}; if it has, restart the coordinator")

    async def _is_being_copied(self, uid: str | None) -> bool:
        """Whether the embedded etcd, which holds the cluster `uid`, is being filled from the former file.

        k3s copies key by key, and reaches kube-system long before the end.
        """
        data = data_directory(self._settings)
        if self._settings.sqlite_file != data.sqlite or not await self._disk.run_briefly(
            lambda: data.has_etcd and not predates_etcd_restore(data.sqlite, data)
        ):
            return False
        try:
            return (await open_datastore(self._settings).discover()).uid == uid
        except CoordinatorError:  # Then k3s cannot copy from it either.
            return False
