"""A slow S3 delays no tick, and a reset connection fails no peer's save."""

import socket
import time

import pytest

from coordinator.backends.memory import MemoryBackend
from coordinator.config.repositories import Policy, RepositoryConfig
from coordinator.repository.repository import Repository
from tests.support import tcp_proxy
from tests.support.fault_proxy import FaultProxy
from tests.support.faults import serving
from tests.support.retention import metric
from tests.support.services import coordinator_on, local_copies, s3_behind
from tests.support.waiting import async_wait_until, wait_until

pytestmark = pytest.mark.endurance


def count(instance, name, **labels):
    return metric(instance.get("/metrics").text, name, **labels)


def copies_in_s3(instance, minio):
    return sorted(key for key in minio.keys(instance.settings["etcd-s3-bucket"]) if "/" not in key)


@pytest.fixture
def proxy(minio):
    with FaultProxy(minio.url) as proxy:
        yield proxy


@pytest.fixture
def instance(make_etcd, minio, proxy, tmp_path):
    return coordinator_on(
        make_etcd(size=1),
        tmp_path,
        s3_behind(proxy, minio),
        etcd_snapshot_schedule_cron="@every 1s",
        etcd_snapshot_retention=2,
    )


def test_while_s3_hangs_ticks_save_and_prune_the_disk_and_uploads_are_bounded(instance, minio, proxy):
    hang = proxy.hold()
    with instance:
        wait_until(lambda: count(instance, "removed_snapshots_total", store="local") >= 5, "local retention")
        assert len(local_copies(instance)) <= 3
        assert "the uploads of 3 earlier rounds are still running" in instance.log
        assert count(instance, "running_rounds") <= 5  # Three uploads, and the rounds that begin and end.
        newest = local_copies(instance)[-1]
        hang.release()
        wait_until(
            lambda: len(found := copies_in_s3(instance, minio)) == 2 and found[0] > newest, "S3 retention", 60
        )


def test_an_upload_beyond_the_bound_is_made_later(instance, minio, proxy):
    instance.settings["etcd-snapshot-retention"] = 1000
    hang = proxy.hold()
    with instance:
        wait_until(lambda: count(instance, "snapshot_failures_total", node="n1", store="s3") >= 2)
        saved = set(local_copies(instance))
        hang.release()
        wait_until(lambda: saved <= set(copies_in_s3(instance, minio)), "the late uploads", 60)


def test_a_pruning_of_s3_that_hangs_delays_no_tick_and_runs_only_once(instance, proxy):
    hang = proxy.hold(lambda request: request.method == "DELETE" and "etcd-snapshot" in request.path)
    with instance:
        wait_until(lambda: hang.hits)
        removed = count(instance, "removed_snapshots_total", store="local")
        wait_until(lambda: count(instance, "removed_snapshots_total", store="local") >= removed + 3)
        held = [request.path for request in proxy.requests if hang.when(request)]
        assert len(held) == len(set(held))
        hang.release()


async def test_a_pruning_of_s3_that_hangs_does_not_delay_that_of_another_remote(instance, proxy):
    offsite = Repository(MemoryBackend(), RepositoryConfig("offsite", Policy(1)))
    hang = proxy.hold(lambda request: request.method == "DELETE" and "etcd-snapshot" in request.path)
    async with serving(instance.settings, extra=[offsite]) as coordinator:

        def removed():
            return metric(coordinator.metrics.render().decode(), "removed_snapshots_total", store="offsite")

        await async_wait_until(lambda: hang.hits)
        before = removed()
        await async_wait_until(lambda: removed() >= before + 3)
        hang.release()


def test_catching_up_after_downtime_does_not_wait_for_s3(instance, proxy):
    with instance:
        wait_until(lambda: count(instance, "rounds_total", trigger="scheduled", status="ok"))
    before = local_copies(instance)
    # A schedule whose last tick is just after that copy, and whose next one is decades away.
    tick = int(before[-1].rpartition("-")[2]) + 1
    wait_until(lambda: time.time() > tick)
    instance.settings["etcd-snapshot-schedule-cron"] = f"@every {tick}s"
    hang = proxy.hold()
    with instance:
        wait_until(lambda: set(local_copies(instance)) - set(before), "the round that catches up")
        hang.release()


@pytest.mark.parametrize("path", ["/v1/snapshots", "/v1/rounds/"], ids=["start", "poll"])
def test_a_reset_connection_does_not_fail_a_peers_save(etcd, tmp_path, monkeypatch, path):
    def node(name, port):
        return coordinator_on(
            etcd,
            tmp_path / name,
            scope="node",
            node_name=name,
            api_listen=f"{etcd[name].host}:{port}",
            api_token="shared-token-of-the-nodes",
        )

    def bound_on_n2(_):
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((etcd["n2"].host, port))
        return listener

    # n1 calls its peers on its own port, where the proxy listens for n2.
    port = etcd.subnet.port()
    monkeypatch.setattr(tcp_proxy, "_bound", bound_on_n2)
    with node("n1", port) as n1, node("n2", etcd.subnet.port()) as n2, FaultProxy(n2.url) as proxy:
        # Twice, since aiohttp repeats a GET once by itself.
        reset = proxy.reset(lambda request: request.path.startswith(path), times=2, response=True)
        round_ = n1.post(body={"nodes": ["n2"]}).json()
        assert (round_["status"], reset.hits) == ("ok", 2)
        assert local_copies(n2) == [copy["name"] for copy in round_["snapshots"]]
