"""Every HTTP client names the cause and the remedy when TLS, a proxy or the server refuses a request."""

import re

import pytest

from coordinator.api.client import connect_to_url
from coordinator.backends.errors import DeniedError
from coordinator.backends.s3.errors import BadKeysError, BlockedError
from coordinator.backup.models import CopyResult, Round, SaveRequest
from coordinator.core.errors import CoordinatorError, NotFoundError, PermanentError, TransientError
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import now
from coordinator.kube.api import open_api
from coordinator.kube.errors import InvalidError
from coordinator.status.heartbeat import Heartbeat
from tests.support.certificates import issue
from tests.support.http_clients import (
    NAMESPACE,
    Answer,
    kube_status,
    open_bucket,
    page,
    stub_server,
    write_kubeconfig,
)
from tests.support.services import configured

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


def s3(status, code, message="", **headers):
    return Answer(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>", headers)


def denied(message):
    return s3(403, "AccessDenied", message)


USER = "User: arn:aws:iam::1:user/kms is not authorized to perform:"
EXPLICIT_DENY = f"{USER} s3:GetObject with an explicit deny in"
WEBHOOK_DENIED = 'admission webhook "a.test" denied the request: no'
ALLOW_IN_PROXY = "^allow this machine's requests in the proxy"
LATER = {"Retry-After": "60"}
S3_CASES = [
    (denied("Access Denied"), DeniedError, "^allow s3:GetObject"),
    (denied(f"{USER} s3:GetObject on resource: arn:aws:s3:::kms/a"), DeniedError, "^allow s3:GetObject"),
    (denied(f"{USER} kms:Decrypt on resource: arn:aws:kms:eu-west-1:1:key/a"), BlockedError, "kms:Decrypt"),
    (s3(400, "KMS.DisabledException", "The key is disabled."), PermanentError, "is enabled"),
    (
        s3(501, "NotImplemented", "Encryption specified but KMS is not configured"),
        PermanentError,
        "KMS is set up",
    ),
    (denied("Access Denied because object protected by object lock."), BlockedError, "^Object Lock"),
    (s3(400, "InvalidRequest", "Object is WORM protected"), PermanentError, "^Object Lock"),
    (denied(f"{EXPLICIT_DENY} a service control policy"), BlockedError, "organiz"),
    (denied(f"{USER} s3:GetObject because no VPC endpoint policy allows it"), BlockedError, "VPC endpoint"),
    (denied(f"{EXPLICIT_DENY} a resource-based policy"), BlockedError, "Deny"),
    (denied("Cannot download file, download bandwidth cap exceeded."), BlockedError, "quota"),
    (s3(403, "QuotaExceeded"), PermanentError, "quota"),
    (s3(507, "XMinioStorageFull"), PermanentError, "^free space"),
    (s3(403, "AllAccessDisabled"), BlockedError, "billing"),
    (s3(403, "RequestTimeTooSkewed"), PermanentError, "clock"),
    (denied("Request is not valid yet"), BlockedError, "clock"),
    (s3(400, "ExpiredToken"), BadKeysError, "expired, so renew"),
    (s3(403, "InvalidAccessKeyId"), BadKeysError, "etcd-s3-access-key"),
    (s3(403, "SignatureDoesNotMatch"), BadKeysError, "etcd-s3-secret-key.*proxy or CDN"),
    (
        s3(301, "PermanentRedirect", **{"x-amz-bucket-region": "eu-west-1"}),
        PermanentError,
        "region to eu-west-1",
    ),
    (s3(400, "InvalidRegionName"), PermanentError, "etcd-s3-region"),
    (s3(400, "InvalidStorageClass"), PermanentError, "etcd-s3-storage-class"),
    (s3(400, "EntityTooLarge"), PermanentError, "16 MiB"),
    (s3(503, "SlowDown"), TransientError, "limiting the rate"),
    (s3(503, "SlowDownRead"), TransientError, "drives"),
    (s3(404, "NoSuchKey", Age="40"), TransientError, "turn off caching"),
    (s3(404, "NoSuchKey", Age="0"), NotFoundError, "coordinator ls"),
    (page(403, "Attention Required! | Cloudflare"), BlockedError, ALLOW_IN_PROXY),
    (page(407, "Cache Access Denied"), PermanentError, "password in etcd-s3-proxy"),
    (page(413, "413 Request Entity Too Large"), PermanentError, "proxy.*16 MiB"),
    (page(502, "502 Bad Gateway"), TransientError, "load balancer in front of it reaches it"),
    (page(302, "Log in"), PermanentError, "not to a web page"),
    (page(404, "Not Found"), PermanentError, "not to a web page"),
]
KUBE_CASES = [
    (kube_status(401, "Unauthorized"), PermanentError, "^renew the credentials"),
    (kube_status(403, 'User "a" cannot get resource "namespaces"'), PermanentError, "^grant that permission"),
    (
        kube_status(403, 'User "system:anonymous" cannot get resource'),
        PermanentError,
        "^no credentials arrived",
    ),
    (kube_status(403, WEBHOOK_DENIED), PermanentError, "webhook's policy"),
    (kube_status(400, WEBHOOK_DENIED), InvalidError, "webhook's policy"),
    (
        kube_status(422, "ValidatingAdmissionPolicy 'a' with binding 'b' denied request"),
        InvalidError,
        "binding",
    ),
    (kube_status(500, 'failed calling webhook "a.test": no endpoints'), TransientError, "webhook's service"),
    (kube_status(403, 'configmaps "a" is forbidden: exceeded quota: b'), PermanentError, "ResourceQuota"),
    (kube_status(403, "in namespace a because it is being terminated"), PermanentError, "namespace is gone"),
    (kube_status(500, "etcdserver: mvcc: database space exceeded"), TransientError, "alarm disarm"),
    (kube_status(500, "etcdserver: request timed out"), TransientError, "etcd's health"),
    (kube_status(413, "Request entity too large: limit is 3145728"), InvalidError, "smaller"),
    (kube_status(429, "Too many requests", **LATER), TransientError, "overloaded"),
    # The API server's priority and fairness filter answers in plain text.
    (Answer(429, "Too many requests, please try again later.", LATER), TransientError, "overloaded"),
    (Answer(404, "404 page not found"), NotFoundError, ""),
    (page(404, "Not Found"), TransientError, "not to a web page"),
    (page(403, "Forbidden"), PermanentError, ALLOW_IN_PROXY),
    (page(413, "413 Request Entity Too Large"), TransientError, "^raise the limit"),
    (page(503, "No server is available"), TransientError, "load balancer in front of it reaches it"),
    (page(302, "Log in"), TransientError, "not to a web page"),
    (page(200, "Log in"), TransientError, "not to a web page"),
]


async def misjudged(server, request, cases):
    """Return the cases whose error is not the expected one.

    One client serves all cases, since making an S3 client takes longer than all its requests.
    """
    wrong = []
    for server.answer, kind, remedy in cases:
        with pytest.raises(CoordinatorError) as caught:
            await request()
        error = caught.value
        # Absence drops records, and a missing right makes 'check' print a policy. Neither may be implied.
        exact = all(
            isinstance(error, other) == issubclass(kind, other) for other in (NotFoundError, BlockedError)
        )
        named = re.search(remedy, str(error).rpartition("; ")[2])
        if not (isinstance(error, kind) and exact and named) or re.search("hidden|<", str(error)):
            wrong.append((server.answer, error))
    return wrong


async def test_each_refusal_by_s3_has_its_remedy():
    async with stub_server() as server, open_bucket(f"http://127.0.0.1:{server.port}") as bucket:
        assert await misjudged(server, lambda: bucket.read("key"), S3_CASES) == []
        # The answer to a HEAD has no body, and yet a lookup names the same cause.
        refused = [case for case in S3_CASES if case[0].status in (400, 403, 407, 501)]
        assert await misjudged(server, lambda: bucket.lookup.describe("key"), refused) == []


async def test_each_refusal_by_the_api_server_has_its_remedy(tmp_path):
    async with (
        stub_server() as server,
        open_api(write_kubeconfig(tmp_path, f"http://127.0.0.1:{server.port}")) as api,
    ):
        assert await misjudged(server, lambda: api.request("GET", NAMESPACE), KUBE_CASES) == []
