"""A bucket and a catalog as years of hourly rounds would leave them."""

import asyncio
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from benchmarks.measure import InvalidRunError, say
from coordinator.app.coordinator import Coordinator
from coordinator.backup.models import SaveRequest, scheduled_round_id
from coordinator.catalog.snapshot_file import record_of
from coordinator.core.names import snapshot_name
from coordinator.repository.sidecars import SHA256_KEY, decode_sidecar, encode_sidecar
from coordinator.rig.cluster import Rig

IN_FLIGHT = 8
HOUR = 3600


async def fill_bucket(rig: Rig, coordinator: Coordinator, copies: int) -> None:
    """One real round, then older copies with its user metadata and sidecars, and a few bytes of content."""
    say(f"putting {copies} copies and their sidecars into the bucket")
    started = await coordinator.rounds.start(SaveRequest())
    await coordinator.rounds.get(started.id, wait=None)
    real = [copy for copy in await coordinator.storage.stores["s3"].list() if copy.origin]
    if len(real) != len(rig.etcd.members):
        raise InvalidRunError(f"the round that serves as a pattern left {len(real)} copies in S3")
    for copy in await coordinator.storage.local.list():
        (rig.snapshot_dir() / copy.name).unlink()
    client, sidecars = rig.minio.client, f"{rig.folder}/.metadata"
    patterns = [
        (
            client.head_object(Bucket=rig.bucket, Key=f"{rig.folder}/{copy.name}")["Metadata"],
            decode_sidecar(rig.minio.read(rig.bucket, f"{sidecars}/{copy.name}")),
        )
        for copy in real
    ]
    newest = int(time.time()) - HOUR

    def put(number: int) -> None:
        age, member = divmod(number, len(patterns))
        labels, pattern = patterns[member]
        unix = newest - age * HOUR
        name = snapshot_name("etcd-snapshot", pattern["coordinator.node"], unix, compressed=False)
        content = name.encode()
        sidecar = pattern | {
            "coordinator.prefix": "etcd-snapshot",
            "coordinator.trigger": "scheduled",
            "coordinator.round": scheduled_round_id(datetime.fromtimestamp(unix, UTC)),
            SHA256_KEY: hashlib.sha256(content).hexdigest(),
        }
        client.put_object(Bucket=rig.bucket, Key=f"{sidecars}/{name}", Body=encode_sidecar(sidecar))
        client.put_object(Bucket=rig.bucket, Key=f"{rig.folder}/{name}", Body=content, Metadata=labels)

    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        await asyncio.to_thread(lambda: list(pool.map(put, range(copies - len(real)))))


async def fill_catalog(coordinator: Coordinator) -> None:
    """Records are created directly, which is quicker than adoption. The reconciler makes the ConfigMap."""
    catalog, reconciler = coordinator.catalog, coordinator.reconciler
    assert catalog
    assert reconciler
    say("reading the bucket, and creating the records")
    await catalog.queue.flush()
    known = {record.name for record in await catalog.api.list_records()}
    wanted = (
        record_of(copy, catalog.api.distribution) for copy in await coordinator.storage.stores["s3"].list()
    )
    missing = [record for record in wanted if record.name not in known]

    async def create() -> None:
        while missing:
            await catalog.api.create_record(missing.pop())

    await asyncio.gather(*(create() for _ in range(IN_FLIGHT)))
    for _ in range(5):
        differences = await reconciler.reconcile()
        await catalog.queue.flush()
        if not differences:
            return
    raise InvalidRunError(f"the reconciler still finds {differences} differences after five passes")
