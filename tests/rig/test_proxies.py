"""The proxies with which other tests inject faults."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator.rig.network import request
from coordinator.rig.process import RigError
from coordinator.rig.s3 import S3Server
from tests.support import FaultProxy, TcpProxy, wait_until


@pytest.fixture
def proxy(minio):
    with FaultProxy(minio.url) as proxy:
        yield proxy


@pytest.fixture
def proxied(minio, proxy, tmp_path):
    server = S3Server("proxied", tmp_path, "127.0.0.1", proxy.port, None)
    server.secret_key = minio.secret_key
    return server


def test_signed_requests_pass_and_are_logged(proxy, proxied):
    bucket, body = proxied.create_bucket(), os.urandom(3 << 20)
    proxied.client.put_object(Bucket=bucket, Key="a b", Body=body)
    assert proxied.client.head_object(Bucket=bucket, Key="a b")["ContentLength"] == len(body)
    assert proxied.read(bucket, "a b") == body
    seen = [(r.method, r.status) for r in proxy.requests if r.path == f"/{bucket}/a b"]
    assert seen == [("PUT", 200), ("HEAD", 200), ("GET", 200)]


def test_faults_strike_only_matching_requests_and_only_so_often(proxy):
    url = f"{proxy.url}/minio/health/live"
    proxy.answer(503, "SlowDown", when=lambda r: "x" in r.query, times=1)
    assert request("GET", url).status == 200
    assert "<Code>SlowDown</Code>" in request("GET", f"{url}?x").text
    assert request("GET", f"{url}?x").status == 200
    proxy.reset(times=1)
    with pytest.raises(ConnectionResetError):
        request("GET", url)
    proxy.stall(times=1)
    with pytest.raises(TimeoutError):
        request("GET", url, timeout=0.2)
    proxy.slow(5, times=1)
    with pytest.raises(TimeoutError):
        request("GET", url, timeout=0.2)
    proxy.refuse()
    with pytest.raises(ConnectionRefusedError):
        request("GET", url)
    proxy.clear()
    assert request("GET", url).status == 200


@pytest.mark.parametrize(("response", "stored"), [(False, []), (True, ["k"])])
def test_a_hold_keeps_the_request_or_only_its_answer(minio, proxy, proxied, response, stored):
    bucket = minio.create_bucket()
    hold = proxy.hold(response=response)
    with ThreadPoolExecutor() as pool:
        put = pool.submit(proxied.client.put_object, Bucket=bucket, Key="k", Body=b"v")
        wait_until(lambda: hold.hits)
        assert (minio.keys(bucket), put.done()) == (stored, False)
        hold.release()
        put.result()
    assert minio.keys(bucket) == ["k"]


def test_the_api_server_can_be_cut_off_and_brought_back(rig, tmp_path):
    with TcpProxy(rig.kube.url) as proxy:
        ask = (
            "--kubeconfig",
            rig.kube.write_kubeconfig(tmp_path / "k", url=proxy.url),
            "get",
            "--raw=/livez",
        )
        proxy.cut()
        with pytest.raises(RigError, match="refused"):
            rig.kubectl(*ask)
        proxy.restore()
        assert rig.kubectl(*ask) == "ok"
