"""Patches the snapshot ConfigMap until its entries match the records."""

import asyncio
from collections.abc import Callable

import structlog

from coordinator.catalog.config_map_entries import DROPPED_COUNT, Patch, plan_patch
from coordinator.catalog.kube_client import CatalogApi
from coordinator.catalog.queue import NotYetError, Project
from coordinator.catalog.scope import RecordScope
from coordinator.catalog.snapshot_file import Record
from coordinator.core.errors import TransientError
from coordinator.core.times import now
from coordinator.kube.documents import Document
from coordinator.kube.errors import ConflictError, InvalidError

log = structlog.get_logger()

_ATTEMPTS = 8
_MOST_SINGLE_READS = 48  # Beyond this, one listing is cheaper.


class ConfigMapWriter:
    """Carries out the queue's `Project` items. It calls `on_patch` after each patch."""

    def __init__(self, api: CatalogApi, scope: RecordScope, on_patch: Callable[[], None]) -> None:
        self._api = api
        self._scope = scope
        self._on_patch = on_patch

    async def sync(self, work: Project) -> None:
        """Send at most one patch, and then check again: a record may have changed before the patch landed."""
        if not (work.keys or work.everything):
            return
        patch = await self._patch(work)
        if patch.drops:
            count = patch.annotations.get(DROPPED_COUNT)
            log.warning(
                "the ConfigMap is full; its oldest entries are left out, and their records stay",
                left_out=count,
            )
        if patch.data:
            _, again = await self._plan(Project({key: work.keys.get(key, frozenset()) for key in patch.data}))
            if again.data:
                raise NotYetError("records changed while the ConfigMap was patched")

    async def _patch(self, work: Project) -> Patch:
        problem: Exception = NotYetError("the ConfigMap keeps changing")
        for _ in range(_ATTEMPTS):
            configmap, patch = await self._plan(work)
            if not patch:
                return patch
            try:
                await self._api.patch_configmap(configmap, patch)
            except ConflictError:
                continue
            except InvalidError as error:  # Too long after all, if another writer added to it meanwhile.
                problem = TransientError(error.cause, error.remedy)
                continue
            self._on_patch()
            return patch
        raise problem

    async def _plan(self, work: Project) -> tuple[Document, Patch]:
        # Read in the reverse of the order of writing, so that a key never seems to lack its record.
        configmap = await self._api.read_configmap()
        records = await self._read_records(work)
        keys = None if work.everything else work.keys.keys()
        return configmap, await asyncio.to_thread(
            plan_patch, configmap, records, keys, self._scope.may_expire, now()
        )

    async def _read_records(self, work: Project) -> list[Record]:
        names = {name for group in work.keys.values() for name in group}
        if work.everything or len(names) > _MOST_SINGLE_READS or not all(work.keys.values()):
            return await self._api.list_records()
        return [record for record in await asyncio.gather(*map(self._api.get_record, names)) if record]
