"""Where and how the journal is kept."""

import asyncio
import os
from datetime import timedelta

import pyrage
import pytest

from coordinator.core.errors import UsageError
from coordinator.core.times import now, to_milliseconds
from coordinator.datastores.revisions import Revision
from coordinator.journal import recorder, service
from coordinator.journal.frames import digest_of
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.segments import Timeline, merges
from tests.journal.helpers import SEGMENTS, booted, windows_in
from tests.support.fault_proxy import FaultProxy
from tests.support.faults import metric
from tests.support.inprocess import coordinator_with
from tests.support.waiting import async_wait_until

KIB = 1 << 10


async def test_without_s3_it_is_on_disk_and_leases_keep_their_time(site):
    site.shared = {}
    async with site.journaling() as coordinator:
        site.live.put(b"/leased", b"1", lease := site.live.grant(700))
        await site.caught_up(coordinator)
    assert site.minio.keys(site.bucket) == []
    assert (
        len(list((site.directory / "n1" / "snapshots").iterdir())) == 1
    )  # k3s takes any file for a snapshot.
    with booted((await site.restore(node="n1")).path) as client:
        assert (client.state(), client.granted(lease)) == (site.live.state(), 700)


async def test_memory_is_bounded_while_s3_is_down_and_nothing_is_lost(site, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_WAITING_BYTES", 512 * KIB)
    with FaultProxy(site.minio.url) as proxy:
        async with site.journaling(etcd_s3_endpoint=proxy.endpoint) as coordinator:
            proxy.answer(403, "AccessDenied", lambda request: request.method == "PUT")
            for number in range(40):
                site.live.put(b"/%d" % number, os.urandom(100 * KIB))
                await asyncio.sleep(0.005)
            await async_wait_until(lambda: coordinator.journal.state().state == "failing")
            await async_wait_until(lambda: metric(coordinator, "journal_lag_seconds") > 0.5)
            assert 512 * KIB <= metric(coordinator, "journal_waiting_bytes") < 1024 * KIB
            proxy.clear()
            await site.caught_up(coordinator)
            assert coordinator.journal.state().state == "writing"
    assert len(site.timelines()) == 1
    assert await site.restored_state() == site.live.state()


@pytest.mark.endurance
async def test_encrypted_it_writes_resumes_and_merges_with_no_private_key(
    site, fast_maintenance, monkeypatch
):
    identity = pyrage.x25519.Identity.generate()
    async with site.journaling(encrypt_to=identity.to_public()) as coordinator:
        await site.write(coordinator, b"/secret", b"1")
    site.live.put(b"/secret", b"2")
    monkeypatch.setattr(service, "merges", lambda segments, time: merges(segments, time + 3_600_000))
    async with site.journaling(encrypt_to=identity.to_public()) as coordinator:
        last = await site.write(coordinator, b"/secret", b"3")
        await async_wait_until(lambda: any(s.last - s.after >= 2 for s in site.segments()), "a merge")
    assert len(site.timelines()) == 1
    stored = b"".join(site.minio.read(site.bucket, key) for key in site.minio.keys(site.bucket, SEGMENTS))
    assert stored.count(b"age-encryption.org/v1") >= 3
    with pytest.raises(UsageError, match=r"journal is encrypted.*--identity-file"):
        await site.restore(last, node="n1")  # Its local base needs no key.
    (key := site.directory / "key").write_text(str(identity))
    key.chmod(0o600)
    assert await site.restored_state(identity_file=key) == site.live.state()


@pytest.mark.endurance
async def test_retention_keeps_the_bases_and_the_window_moves_on(site, fast_maintenance):
    async with site.journaling(journal_retention="3s", etcd_snapshot_retention=1) as coordinator:
        first, store = await site.caught_up(coordinator), coordinator.storage.journal_store
        early = await site.write(coordinator, b"/early")

        async def moved_on():
            await site.write(coordinator, b"/k")
            window = await site.caught_up(coordinator)
            assert window.start <= max(
                first.bases[0].created + timedelta(seconds=1), now() - timedelta(seconds=2)
            )
            gone = first.bases[0].name not in {copy.name for copy in await store.list()}
            return gone and (await SegmentStore(store).segments())[0].after > early

        await async_wait_until(moved_on, "the window to move on")
        await site.caught_up(coordinator)
    # The window is read once nothing prunes any more. On a slow machine it may by then have a single base.
    async with coordinator_with(site.settings("spare")) as reader:
        window = (await windows_in(reader.storage.journal_store))[-1]
    oldest = window.bases[0].origin.revision_at_least
    assert oldest > early
    assert await site.restored_state(oldest) == site.live.state(oldest)
    with pytest.raises(UsageError, match="outside"):
        await site.restore(early)


def test_times_do_not_run_ahead_when_many_revisions_share_a_millisecond():
    time = to_milliseconds(now())
    writer = recorder.Recorder(None, None, recorder.WriteBuffer(None, [], 1), 1, str, str)
    writer.position = recorder.Position(Timeline(0, "a", "0", "b"), 1, digest_of([]), time)
    writer.continuous = True
    for number in range(2, 100):
        writer.accept([Revision(number, time, [(False, b"x")])], {})
    assert (writer.position.revision, writer.position.time) == (99, time)
