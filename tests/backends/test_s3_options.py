"""The S3 settings: TLS, proxies, addressing and credentials."""

import base64
import contextlib
import traceback

import pytest
import trustme

from coordinator.backends.s3.endpoint import endpoint_url
from coordinator.backends.s3.transport import Transport
from coordinator.config.s3 import S3Place
from coordinator.core.errors import CoordinatorError, PermanentError, TransientError, UsageError
from tests.support.forward_proxy import ForwardProxy
from tests.support.stores import LARGE, NAME, SMALL, read

OTHER_CA = trustme.CA().cert_pem.bytes()


def b64(content):
    return base64.b64encode(content).decode()


async def failure(call, kind, match):
    """Everything that a log of the error could show."""
    with pytest.raises(kind, match=match) as caught:
        await call
    return "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.parametrize("trust", ["path", "base64", "pem", "several", "skip"])
async def test_a_private_authority_and_skip_verify_work_separately(make_s3, minio_tls, put, trust):
    pem = minio_tls.ca.read_bytes()
    changes = {
        "path": {"endpoint_ca": str(minio_tls.ca)},
        "base64": {"endpoint_ca": b64(pem)},
        "pem": {"endpoint_ca": (OTHER_CA + pem).decode()},
        "several": {"endpoint_ca": f"{b64(OTHER_CA)} {minio_tls.ca}"},
        "skip": {"skip_ssl_verify": True},
    }[trust]
    store = make_s3(minio_tls, minio_tls.create_bucket(), **changes)
    content = LARGE if trust == "path" else SMALL
    await put(store, content)
    assert await read(store) == content


@pytest.mark.parametrize("authority", ["", b64(OTHER_CA)], ids=["system", "other"])
async def test_an_unknown_certificate_is_refused(make_s3, minio_tls, authority):
    store = make_s3(minio_tls, "bucket", endpoint_ca=authority)
    await failure(store.list(), PermanentError, "not trusted.*etcd-s3-endpoint-ca")


@pytest.mark.parametrize(
    ("changes", "kind", "match"),
    [
        ({"insecure": False}, PermanentError, "TLS failed.*etcd-s3-insecure"),
        ({"insecure": False, "endpoint_ca": "/no/ca.pem"}, UsageError, "/no/ca.pem.*No such file"),
        ({"insecure": False, "endpoint_ca": "/dev/null"}, UsageError, "gives no certificate"),
        ({"bucket_lookup": "virtual"}, UsageError, "use auto, dns or path"),
        ({"proxy": "socks5://me:hidden@127.0.0.1:1"}, UsageError, "etcd-s3-proxy must look like"),
        ({"secret_key": ""}, UsageError, "set both"),
        ({"secret_key": "hidden"}, PermanentError, "SignatureDoesNotMatch.*etcd-s3-secret-key"),
        ({"access_key": "hidden"}, PermanentError, "InvalidAccessKeyId.*etcd-s3-access-key"),
        ({"session_token": "hidden\nline"}, PermanentError, "ListObjectsV2"),
        ({"access_key": "", "secret_key": ""}, PermanentError, "found no credentials"),
        ({"region": "not a region"}, PermanentError, "not a region"),
        ({}, PermanentError, "s3://absent/prod/.*NoSuchBucket.*etcd-s3-bucket"),
    ],
)
async def test_a_wrong_setting_is_named_and_secrets_are_not(make_s3, minio, changes, kind, match):
    text = await failure(make_s3(minio, "absent", **changes).list(), kind, match)
    assert "hidden" not in text and minio.secret_key not in text


async def test_a_refused_connection_is_transient(proxied, proxy, put):
    proxy.refuse()
    await failure(put(proxied()), TransientError, f"cannot reach {proxy.endpoint}: connection refused")


@pytest.mark.parametrize("server", ["minio", "minio_tls"])
async def test_s3_alone_uses_its_proxy(request, make_s3, put, server):
    server = request.getfixturevalue(server)
    bucket = server.create_bucket()
    with ForwardProxy(server.url, login="me:p@ss") as proxy:

        def through(password):
            url = f"http://me:{password}@{proxy.endpoint}"
            return make_s3(server, bucket, proxy=url, endpoint_ca=str(server.ca or ""))

        store = through("p%40ss")
        await put(store)
        assert await read(store) == SMALL and server.endpoint in proxy.lines[0]
        assert "hidden" not in await failure(through("hidden").list(), PermanentError, "407.*etcd-s3-proxy")
        proxy.cut()
        assert "hidden" not in await failure(through("hidden").list(), TransientError, "reach the proxy")


@pytest.mark.parametrize(
    ("setting", "no_proxy", "used"), [("", "", True), ("none", "", False), ("", "a.test,127.0.0.0/8", False)]
)
async def test_proxy_variables_apply_unless_turned_off(
    make_s3, minio, bucket, monkeypatch, setting, no_proxy, used
):
    with ForwardProxy(minio.url) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", no_proxy)
        assert await make_s3(minio, bucket, proxy=setting).list() == []
        assert bool(proxy.lines) == used


@pytest.mark.parametrize(
    ("endpoint", "lookup", "address"),
    [
        ("minio.test:9000", "", "minio.test:9000/backups"),
        ("minio.test:9000", "dns", "backups.minio.test:9000"),
        ("oss.aliyuncs.test", "auto", "backups.oss.aliyuncs.test"),
        ("oss.aliyuncs.test", "path", "oss.aliyuncs.test/backups"),
    ],
)
async def test_custom_endpoints_use_path_style_by_default(make_s3, minio, endpoint, lookup, address):
    """These names are never resolved; the proxy notes them, and relays to our own MinIO."""
    with ForwardProxy(minio.url) as proxy:
        changes = {"endpoint": endpoint, "bucket_lookup": lookup, "region": "eu-west-1", "proxy": proxy.url}
        with contextlib.suppress(CoordinatorError):
            await make_s3(minio, "backups", **changes).stat(NAME)
    assert proxy.lines[0] == f"HEAD http://{address}/prod/{NAME} HTTP/1.1"


@pytest.mark.parametrize(
    ("endpoint", "region", "variable", "host", "signed_for"),
    [
        ("s3.amazonaws.com", "us-east-1", "", "s3.dualstack.us-east-1.amazonaws.com", "us-east-1"),
        ("s3.amazonaws.com", "cn-north-1", "", "s3.dualstack.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        ("s3-eu-west-1.amazonaws.com", "us-east-1", "", "s3.dualstack.eu-west-1.amazonaws.com", "eu-west-1"),
        ("s3.amazonaws.com", "us-iso-east-1", "", "s3.us-iso-east-1.c2s.ic.gov", "us-iso-east-1"),
        ("s3.amazonaws.com", "eu-west-1", "false", "s3.eu-west-1.amazonaws.com", "eu-west-1"),
        (
            "s3-fips.us-east-2.amazonaws.com",
            "us-east-2",
            "true",
            "s3-fips.us-east-2.amazonaws.com",
            "us-east-2",
        ),
    ],
)
async def test_aws_is_called_by_its_dual_stack_name(
    make_s3, minio, monkeypatch, endpoint, region, variable, host, signed_for
):
    """The request is stopped before it is sent."""
    requests = []

    async def stop(_, request):
        requests.append(request)
        raise PermanentError("not sent")

    monkeypatch.setattr(Transport, "send", stop)
    if variable:
        monkeypatch.setenv("AWS_USE_DUALSTACK_ENDPOINT", variable)
    store = make_s3(minio, "backups", endpoint=endpoint, region=region, insecure=False)
    await failure(store.list(), PermanentError, "not sent")
    assert requests[0].url.startswith(f"https://backups.{host}/?")
    assert f"/{signed_for}/s3/" in str(requests[0].headers["Authorization"])


@pytest.mark.parametrize(
    "endpoint",
    [
        "bucket.vpce-1a2b-3c4d.s3.us-east-1.vpce.amazonaws.com",
        "s3-fips-us-gov-west-1.amazonaws.com",
        "s3-accelerate.amazonaws.com",
        "minio-1.elb.us-east-1.amazonaws.com",
        "s3.eu-west-1.amazonaws.com.example.test",
    ],
)
def test_other_names_are_used_as_they_are_given(endpoint):
    assert endpoint_url(S3Place(endpoint, "backups", "")) == f"https://{endpoint}"


async def test_keys_can_come_from_variables(make_s3, minio, bucket, put, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)
    await put(make_s3(minio, bucket, access_key="", secret_key=""))
    assert minio.read(bucket, f"prod/{NAME}") == SMALL


async def test_a_credentials_file_is_read_again_after_a_refusal(
    make_s3, minio, bucket, monkeypatch, tmp_path
):
    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    profile = f"[default]\naws_access_key_id={minio.access_key}\naws_secret_access_key="
    store = make_s3(minio, bucket, access_key="", secret_key="")

    file.write_text(profile + "revoked")
    with pytest.raises(PermanentError):
        await store.stat(NAME)
    file.write_text(profile + minio.secret_key)
    assert await store.stat(NAME) is None
