"""Real etcd and gRPC, with each kind of certificate: they connect, or the error names the cause."""

import re

import pytest
from aetcd import rpc

from coordinator.datastores.etcd.channels import Credentials, explain, remedy_for
from coordinator.rig.etcd import LoopbackEtcd
from tests.support.certificates import issue
from tests.support.checks import checked, having
from tests.support.http_clients import stub_server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LoopbackEtcd(tmp_path_factory.mktemp("etcd"), size=1) as cluster:
        yield cluster


async def outcome(url, credentials):
    try:
        async with credentials.channel(url) as channel:
            await rpc.MaintenanceStub(channel).Status(rpc.StatusRequest(), timeout=30)
    except rpc.AioRpcError as error:
        return f"{explain(error)}; {remedy_for(error)}"
    return "connected"


@pytest.mark.etcd_versions
async def test_each_server_certificate_connects_or_is_named_as_the_cause(cluster):
    """etcd reads its certificate again for each connection."""
    member, client = cluster["n1"], cluster.client
    root, edwards, large = issue(), issue(key_type="Ed25519"), issue(key_type="P-521")
    issuing = issue(root)
    for trusted, certificate, expected in [
        (issuing, issue(issuing, member.host), "connected"),
        (edwards, issue(edwards, member.host), "connected"),
        (large, issue(large, member.host, key_type="P-384"), "connected"),
        (
            root,
            issue(root, member.host, key_type="P-521"),
            "etcd's certificate has a P-521 .*; issue .*P-256",
        ),
        (
            root,
            issue(root, member.host, key_type="Ed25519"),
            "etcd's certificate .* Ed25519 .*; issue .*P-256",
        ),
        (root, issue(root, member.host, days=(-2, -1)), "has expired; renew"),
        (root, issue(root, member.host, days=(1, 2)), "not valid yet; correct the clock"),
        (root, issue(root, "127.0.0.2"), "another host name; .*etcd-endpoints"),
        (root, issue(issue(), member.host), "not trusted; set etcd-cacert"),
    ]:
        certificate.write(member.identity.cert, member.identity.key)
        credentials = Credentials(trusted.pem, client.cert.read_bytes(), client.key.read_bytes())
        assert re.search(expected, await outcome(member.client_url, credentials))


@pytest.mark.etcd_versions
async def test_a_client_certificate_that_cannot_work_is_named_as_the_cause(cluster, tmp_path):
    member = cluster["n1"]
    cluster.authority.issue("n1", member.host)
    for key_type, expected in [
        ("P-521", "client certificate .*P-521.*; issue etcd-cert .*P-256"),
        ("Ed25519", "client certificate .*Ed25519.*; issue etcd-cert .*P-256"),
        # From another CA. etcd's alert can be lost when it closes the connection.
        ("P-256", "; .*etcd-cert and etcd-key"),
    ]:
        files = issue(issue(), "127.0.0.1", key_type=key_type).write(tmp_path / "crt", tmp_path / "key")
        credentials = Credentials.load(cluster.client.ca, *files)
        assert re.search(expected, await outcome(member.client_url, credentials))


async def test_check_gives_the_key_type_and_its_remedy(cluster, tmp_path):
    cert, key = issue(issue(), "127.0.0.1", key_type="Ed25519").write(tmp_path / "crt", tmp_path / "key")
    own = {"etcd-cert": cert, "etcd-key": key, "etcd-snapshot-dir": tmp_path, "cluster-config": "off"}
    finding = having(await checked(cluster.settings() | own), "failed")["etcd: members"]
    assert "Ed25519" in finding.detail and "P-256" in finding.remedy


async def test_the_wrong_scheme_or_server_is_named(cluster):
    credentials = Credentials.load(cluster.client.ca, cluster.client.cert, cluster.client.key)
    assert "use https://" in await outcome(f"http://{cluster['n1'].address}", credentials)
    async with stub_server() as web:
        assert "use http://" in await outcome(f"https://127.0.0.1:{web.port}", credentials)
        assert "HTTP/1 server" in await outcome(f"http://127.0.0.1:{web.port}", credentials)
