"""On an IPv6-only node, etcd listens on [::1] and 127.0.0.1 refuses connections."""

import socket

import pytest
from structlog.testing import capture_logs

from coordinator.core.timeouts import Timeouts
from coordinator.datastores.etcd import cluster as cluster_module
from coordinator.datastores.etcd.cluster import EtcdCluster
from coordinator.rig import etcd as rig_etcd
from coordinator.rig.member import initial_cluster
from tests.support.checks import checked, configured, having
from tests.support.inprocess import coordinator_with, save


@pytest.fixture(scope="module")
def ipv6_etcd(tmp_path_factory):
    cluster = rig_etcd.LoopbackEtcd(tmp_path_factory.mktemp("etcd"), size=1)
    member = cluster["n1"]
    with socket.socket() as client, socket.socket() as peer:  # Bound and not listening, so they refuse.
        client.bind(("127.0.0.1", 0))
        peer.bind(("127.0.0.1", 0))
        member.host = member.bind = "[::1]"
        member.port, member.peer_port = client.getsockname()[1], peer.getsockname()[1]
        member.identity = cluster.authority.issue("n1", "::1")
        member.initial_cluster = initial_cluster([member])
        with cluster:
            yield cluster


def test_the_default_endpoint_stands_for_both_addresses_and_another_port_does_not():
    def endpoints(settings):
        return EtcdCluster.of(configured(settings | {"cluster-config": "off"}).settings).endpoints

    assert endpoints({}) == ("http://127.0.0.1:2379", "http://[::1]:2379")
    both = ("https://127.0.0.1:2379", "https://[::1]:2379")
    assert endpoints({"etcd-endpoints": both[0]}) == endpoints({"etcd-endpoints": ",".join(both)}) == both
    assert endpoints({"etcd-endpoints": "https://127.0.0.1:12379"}) == ("https://127.0.0.1:12379",)


@pytest.mark.parametrize("scope", ["cluster", "node"])
async def test_the_address_that_refuses_causes_no_failure_or_warning(ipv6_etcd, tmp_path, monkeypatch, scope):
    """The node is not named like the member, so with scope node only the endpoint shows whose it is."""
    port = ipv6_etcd["n1"].port
    monkeypatch.setattr(cluster_module, "LOOPBACK_PORTS", (port,))
    # A wait for the address that refuses would outlast the test's own time limit.
    timeouts = Timeouts(discovery=3600, quorum=3600)
    settings = ipv6_etcd.settings() | {
        "etcd-endpoints": f"https://127.0.0.1:{port}",
        "etcd-snapshot-dir": tmp_path,
        "cluster-config": "off",
        "catalog": "off",
        "scope": scope,
        "node-name": "host-7",
        "api-token": "shared-token-of-the-nodes",
        "api-listen": f"[::1]:{ipv6_etcd.subnet.port()}",
    }
    with capture_logs() as logs:
        async with coordinator_with(settings, timeouts=timeouts) as coordinator:
            assert (await save(coordinator)).status == "ok"
            status = await coordinator.status.current(serving=False)
    assert not [reason for reason in status.reasons if "answer" in reason.text or "refused" in reason.text]
    assert not [entry for entry in logs if entry["log_level"] in ("warning", "error")]
    findings = await checked(settings, timeouts=timeouts)
    assert {"etcd: member n1", "etcd: alarms", "etcd: quota"} <= having(findings, "ok").keys()
    assert not [
        name for name in having(findings, "warning", "failed") if name.startswith(("etcd:", "peers:"))
    ]
