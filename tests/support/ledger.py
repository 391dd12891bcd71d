"""For tests of the ledger and the report: writers, stores in memory, and reading back what was written."""

import json
from datetime import timedelta

from coordinator.backends.memory import MemoryBackend
from coordinator.config.repositories import RepositoryConfig
from coordinator.core.scheduler import SYSTEM_CLOCK
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import now
from coordinator.repository.ledger import Ledger
from coordinator.repository.ledger_objects import lines_of, list_objects
from coordinator.repository.repository import Repository
from coordinator.repository.storage import LocalStore
from coordinator.status.report.reading import build_report
from tests.support.services import loaded

PATIENT = Timeouts(ledger_delay=0, ledger_flush=120)


def in_memory(name="far", clock=SYSTEM_CLOCK, **properties):
    return Repository(MemoryBackend(clock), RepositoryConfig(name, **properties))


def writer(directory, *remotes, node="n1", clock=SYSTEM_CLOCK, timeouts=PATIENT):
    """Return the ledger of a new process on the machine whose files are below `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    settings = loaded({"etcd-snapshot-dir": directory / "snapshots", "node-name": node})
    local = LocalStore(settings.snapshot_directory, node)
    return Ledger(settings, [local, *remotes], clock=clock, timeouts=timeouts)


async def written(store):
    """Return the entries in a store, as plain JSON."""
    contents = [await store.blobs.read(str(name)) for name in sorted(await list_objects(store))]
    return [json.loads(line) for content in contents for line in lines_of(content)]


async def report_on(*stores, days=90, until=None, writer=""):
    until = until or now()
    return await build_report({one.name: one for one in stores}, until - timedelta(days=days), until, writer)
