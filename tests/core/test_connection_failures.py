"""Every HTTP client trusts an issuing CA, and names the cause when TLS or a proxy stands in its way."""

import re

import pytest

from coordinator.api.client import connect_to_url
from coordinator.backup.models import CopyResult, Round, SaveRequest
from coordinator.core.errors import CoordinatorError
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import now
from coordinator.kube.api import open_api
from coordinator.status.heartbeat import Heartbeat
from tests.support.certificates import issue
from tests.support.checks import configured
from tests.support.http_clients import NAMESPACE, Answer, open_bucket, stub_server, write_kubeconfig

ROOT = issue()
ISSUING = issue(ROOT)
VALID = issue(ISSUING, "127.0.0.1")
GOOD_COPY = CopyResult(name="a", node="n1", store="local", location="", size=1, created=now())
GOOD_ROUND = Round(id="r", catalog="off", started=now(), snapshots=[GOOD_COPY])


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Makes one request with the named client, which trusts the issuing CA alone. Gives the error's text."""
    ca = tmp_path / "ca.crt"
    ca.write_bytes(ISSUING.pem)

    async def s3(url, proxy):
        async with open_bucket(url, ca, proxy or "none") as bucket:
            await bucket.read("key")

    async def kube(url, proxy):
        cluster = {"certificate-authority": str(ca)} | ({"proxy-url": proxy} if proxy else {})
        async with open_api(write_kubeconfig(tmp_path, url, **cluster)) as api:
            await api.request("GET", NAMESPACE)

    async def peer(url, _):
        async with connect_to_url(url, "hidden", ca) as client:
            await client.check_alive()

    async def monitor(url, proxy):
        monkeypatch.setenv("SSL_CERT_FILE", str(ca))
        if proxy:
            monkeypatch.setenv("HTTPS_PROXY", proxy)
        settings = configured({"heartbeat-url": f"{url}/hidden", "cluster-config": "off"}).settings
        problems, once = [], Timeouts(heartbeat_pauses=(0,))
        heartbeat = Heartbeat(settings, lambda: None, report_error=problems.append, timeouts=once)
        async with heartbeat.running():
            heartbeat.after(GOOD_ROUND, SaveRequest())
        if problems:
            raise CoordinatorError(problems[0])

    async def call(client, url, proxy=""):
        try:
            await {"s3": s3, "kube": kube, "peer": peer, "monitor": monitor}[client](url, proxy)
        except CoordinatorError as error:
            assert "hidden" not in str(error)
            return str(error)
        return ""

    return call


@pytest.mark.parametrize("client", ["s3", "kube", "peer", "monitor"])
async def test_a_ca_file_with_only_the_issuing_ca_is_trusted(call, tmp_path, client):
    async with stub_server(tls=VALID.server_context(tmp_path)) as server:
        assert await call(client, f"https://127.0.0.1:{server.port}") == ""
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("client", "ca_setting", "address_setting"),
    [
        ("s3", "etcd-s3-endpoint-ca", "etcd-s3-endpoint"),
        ("kube", "certificate-authority", "kubeconfig"),
        ("peer", "api-tls-ca", "api-url"),
        ("monitor", "SSL_CERT_FILE", "heartbeat-url"),
    ],
)
async def test_each_fault_of_tls_has_its_own_remedy(call, tmp_path, client, ca_setting, address_setting):
    for certificate, expected in [
        (issue(issue(ROOT), "127.0.0.1"), f"not trusted.*; put the CA .*{ca_setting}"),  # The same root.
        (issue(ISSUING, "127.0.0.1", days=(-2, -1)), "has expired; renew"),
        (issue(ISSUING, "127.0.0.1", days=(1, 2)), "not valid yet; correct the clock"),
        (issue(ISSUING, "127.0.0.2"), f"another host name; use a name .*{address_setting}"),
        (None, "the port serves plain HTTP; "),
    ]:
        async with stub_server(tls=certificate and certificate.server_context(tmp_path)) as server:
            assert re.search(expected, await call(client, f"https://127.0.0.1:{server.port}"))


@pytest.mark.parametrize(
    ("client", "setting"), [("s3", "etcd-s3-proxy"), ("kube", "proxy-url"), ("monitor", "HTTPS_PROXY")]
)
async def test_a_proxy_that_refuses_the_tunnel_is_named(call, client, setting):
    async with stub_server() as proxy, stub_server() as server:
        for status, expected in [
            (407, f"proxy answered HTTP 407.*; check the user and password in {setting}"),
            (403, "proxy answered HTTP 403.*; allow that host and port in the proxy's rules"),
            (502, "proxy answered HTTP 502.*; check that .* the proxy can resolve and reach it"),
        ]:
            proxy.answer = Answer(status, "")
            url, through = f"https://127.0.0.1:{server.port}", f"http://me:hidden@127.0.0.1:{proxy.port}"
            assert re.search(expected, await call(client, url, through))
    assert not server.requests


async def test_plain_http_to_a_tls_port_is_named(call, minio_tls, tmp_path):
    """MinIO answers as the API server does, since both use Go's HTTP server."""
    url = f"http://{minio_tls.endpoint}"
    assert re.search("expects TLS.*; turn etcd-s3-insecure off", await call("s3", url))
    assert re.search("expects TLS.*; .*kubeconfig with https://", await call("kube", url))
    async with stub_server(tls=VALID.server_context(tmp_path)) as server:
        assert "use https:// in api-url" in await call("peer", f"http://127.0.0.1:{server.port}")
