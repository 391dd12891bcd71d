"""A CDN that turns HEAD into GET for names that end in .zip, and that may answer from its cache."""

import contextlib
import re

import pytest

from coordinator.core.errors import CoordinatorError, NameTakenError, PermanentError, TransientError
from coordinator.status.check.s3 import check_s3
from tests.support.checks import having
from tests.support.restores import Site, samples
from tests.support.snapshots import zipped
from tests.support.stores import LARGE, NAME, SMALL, options_for, other_bytes, read

ZIP = f"{NAME}.zip"


async def test_copies_are_saved_listed_and_read_as_without_it(proxied, proxy, put, minio, bucket):
    proxy.act_as_cdn()
    copy = await put(proxied(), LARGE, ZIP)
    minio.client.put_object(Bucket=bucket, Key=f"prod/empty-{ZIP}")
    store = proxied()
    assert await store.list() == [copy]
    proxy.requests.clear()
    assert (await store.stat(ZIP), await read(store, ZIP)) == (copy, LARGE)
    assert (await store.stat(f"absent-{ZIP}"), await store.stat(f"empty-{ZIP}")) == (None, None)
    assert "HEAD" not in {request.method for request in proxy.requests}
    with pytest.raises(NameTakenError):
        await put(store, other_bytes(LARGE), ZIP)


def test_ls_fetch_verify_and_restore_work(proxy, minio, tmp_path):
    site = Site(minio, tmp_path)
    minio.client.put_object(Bucket=site.bucket, Key=f"f/{ZIP}", Body=zipped(samples()[0], NAME))
    proxy.act_as_cdn()
    through = ("--etcd-s3-endpoint", proxy.url)
    assert ZIP in site.run("ls", *through).stdout
    site.run("fetch", ZIP, "--to", site.out / "fetched", *through)
    site.run("verify", ZIP, "--depth", "checksum", *through)
    site.run("restore", ZIP, "--to", site.out / "restored", *through)
    assert (site.out / "fetched").is_file() and (site.out / "restored").is_file()


async def test_a_gateway_that_refuses_every_head_stops_no_read(proxied, proxy, put, minio, bucket):
    """Unlike the CDN, it passes Range on, so the size is in Content-Range."""
    copy = await put(proxied())
    minio.client.put_object(Bucket=bucket, Key=f"prod/empty-{NAME}")
    proxy.answer(405, "MethodNotAllowed", lambda r: r.method == "HEAD")
    store, chunks = proxied(), []
    assert (await store.stat(NAME), await store.stat(f"empty-{NAME}")) == (copy, None)
    assert await store.read_again(NAME, chunks.append)
    assert b"".join(chunks) == SMALL


async def test_no_refusal_and_no_cached_404_passes_for_absence(proxied, proxy, put, minio, bucket):
    store = proxied()
    await put(store, name=ZIP)
    stored = minio.keys(bucket)

    def is_copy(request):
        return request.method == "GET" and request.path.endswith(f"prod/{ZIP}")

    for status, code, listing_denied, kind in [
        (404, "NoSuchKey", False, TransientError),
        (404, "NoSuchKey", True, PermanentError),
        (403, "AccessDenied", False, PermanentError),
    ]:
        proxy.clear()
        proxy.act_as_cdn()
        proxy.answer(status, code, is_copy)
        proxy.answer(403, "AccessDenied", lambda r, denied=listing_denied: denied and "list-type" in r.query)
        with pytest.raises(kind):
            await store.stat(ZIP)
        with contextlib.suppress(CoordinatorError):
            await store.clear_remains(ZIP)  # It removes a sidecar whose copy is absent.
        assert minio.keys(bucket) == stored


async def test_a_download_does_not_go_on_in_another_object(proxied, proxy, minio, bucket, monkeypatch):
    """A cache serves Range itself, and may not pass If-Match on."""
    forward = proxy._forward
    monkeypatch.setattr(
        proxy, "_forward", lambda request, raw: forward(request, re.sub(rb"(?im)^if-match:.*\n", b"", raw))
    )
    minio.client.put_object(Bucket=bucket, Key=f"prod/{ZIP}", Body=LARGE)
    proxy.slow(times=1, bytes_per_second=1 << 20)
    chunks = proxied().read(ZIP)
    await anext(chunks)
    proxy.cut()
    minio.client.put_object(Bucket=bucket, Key=f"prod/{ZIP}", Body=other_bytes(LARGE))
    proxy.restore()
    with pytest.raises(PermanentError, match="was replaced"):
        async for _ in chunks:
            pass


async def test_a_cached_404_hides_no_sidecar(proxied, proxy, put):
    await put(proxied(), name=ZIP)
    proxy.act_as_cdn()
    proxy.answer(404, "NoSuchKey", lambda r: "/.metadata/" in r.path)
    with pytest.raises(TransientError, match="turn off caching"):
        await proxied().stat(ZIP)


async def test_a_cached_404_does_not_make_a_restore_pass_over_a_copy(proxied, proxy, put):
    store = proxied()
    await put(store, name=ZIP)
    proxy.act_as_cdn()
    await store.stat(ZIP)
    proxy.answer(404, "NoSuchKey", lambda r: r.method == "GET" and r.path.endswith(f"prod/{ZIP}"))
    with pytest.raises(TransientError, match="turn off caching"):
        await read(store, ZIP)


async def test_check_finds_the_cdn_and_does_not_blame_the_keys(proxy, minio, bucket):
    proxy.act_as_cdn()
    proxy.answer(400, "InvalidArgument", lambda request: "if-none-match" in request.headers)
    options = options_for(minio, bucket, endpoint=proxy.endpoint)
    findings = having(await check_s3(options), "warning", "failed")
    statuses = {name: finding.status for name, finding in findings.items()}
    assert statuses == {"s3: head": "warning", "s3: conditional write": "warning"}
    assert "CDN" in findings["s3: head"].remedy and "one instance" in findings["s3: conditional write"].remedy
    assert minio.keys(bucket) == []


async def test_check_does_not_ask_for_an_s3_right_when_the_cause_is_another(proxy, minio, bucket):
    proxy.answer(403, "KMS.AccessDeniedException", lambda request: request.method == "PUT")
    findings = having(await check_s3(options_for(minio, bucket, endpoint=proxy.endpoint)), "failed")
    assert "kms:GenerateDataKey" in findings["s3: put"].remedy
