"""Each error reply from S3, the API server or a proxy in front of them gets the right remedy."""

import re

import pytest

from coordinator.backends.errors import DeniedError
from coordinator.backends.s3.errors import BadKeysError, BlockedError
from coordinator.core.errors import CoordinatorError, NotFoundError, PermanentError, TransientError
from coordinator.kube.api import open_api
from coordinator.kube.errors import InvalidError
from tests.support.http_clients import (
    NAMESPACE,
    Answer,
    kube_status,
    open_bucket,
    page,
    stub_server,
    write_kubeconfig,
)


def s3(status, code, message="", **headers):
    return Answer(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>", headers)


def denied(message):
    return s3(403, "AccessDenied", message)


USER = "User: arn:aws:iam::1:user/kms is not authorized to perform:"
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
    (
        denied(f"{USER} s3:GetObject with an explicit deny in a service control policy"),
        BlockedError,
        "organiz",
    ),
    (denied(f"{USER} s3:GetObject because no VPC endpoint policy allows it"), BlockedError, "VPC endpoint"),
    (denied(f"{USER} s3:GetObject with an explicit deny in a resource-based policy"), BlockedError, "Deny"),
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
    (
        page(403, "Attention Required! | Cloudflare"),
        BlockedError,
        "^allow this machine's requests in the proxy",
    ),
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
    (
        kube_status(403, 'admission webhook "a.test" denied the request: no'),
        PermanentError,
        "webhook's policy",
    ),
    (kube_status(400, 'admission webhook "a.test" denied the request: no'), InvalidError, "webhook's policy"),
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
    (kube_status(429, "Too many requests", **{"Retry-After": "60"}), TransientError, "overloaded"),
    # The API server's priority and fairness filter answers in plain text.
    (
        Answer(429, "Too many requests, please try again later.", {"Retry-After": "60"}),
        TransientError,
        "overloaded",
    ),
    (Answer(404, "404 page not found"), NotFoundError, ""),
    (page(404, "Not Found"), TransientError, "not to a web page"),
    (page(403, "Forbidden"), PermanentError, "^allow this machine's requests in the proxy"),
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
