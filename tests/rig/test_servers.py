"""The rig's servers, and the proxies that inject faults, behave as other tests assume."""

import os
import signal
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import grpc
import pytest

from coordinator.rig import fill, network
from coordinator.rig.kube import CONFIG_MAPS
from coordinator.rig.network import request
from coordinator.rig.process import RigError, Server
from coordinator.rig.s3 import S3Server
from tests.support import FaultProxy, TcpProxy, wait_until


def test_etcd_turns_away_a_client_without_a_certificate(etcd):
    url = f"{etcd['n2'].client_url}/health"
    assert network.answers(url, etcd.client.client_context())
    assert not network.answers(url, ssl.create_default_context(cafile=etcd.client.ca))


def test_restore_brings_back_the_keys_of_the_snapshot(make_etcd, tmp_path):
    etcd = make_etcd()
    count = fill.fill(etcd, 0.5)
    before = etcd.keys()
    assert len(before) == count
    assert before == dict(islice(fill.objects(1), count))
    etcd.etcdctl("snapshot", "save", tmp_path / "db", node="n1")
    etcd.etcdctl("put", "later", "1")
    assert etcd.restored_keys(tmp_path / "db") == before
    etcd.restore(tmp_path / "db")
    assert etcd.keys(node="n3") == before


def test_a_new_channel_does_not_take_over_the_connection_of_an_old_one(make_etcd):
    """After a restart that connection is dead, and the first call on it can fail."""
    etcd = make_etcd(size=1, tls=False)
    with etcd.channel() as old:
        grpc.channel_ready_future(old).result(timeout=20)
        etcd["n1"].freeze()
        with etcd.channel() as new:
            ready = grpc.channel_ready_future(new)
            with pytest.raises(grpc.FutureTimeoutError):
                ready.result(timeout=0.5)
            etcd["n1"].thaw()
            ready.result(timeout=20)


def test_a_learner_joins_a_plain_cluster(make_etcd):
    etcd = make_etcd(size=1, tls=False)
    learner = etcd.add_learner()
    line = f"{learner.name}, {learner.peer_url}, {learner.client_url}, true"
    wait_until(lambda: line in etcd.etcdctl("member", "list"))
    assert learner.client_url not in etcd.endpoints


def test_nodes_have_the_roles_of_a_split_cluster(rig):
    def named(selector):
        return rig.kubectl("get", "nodes", "-l", selector, "-o", "jsonpath={.items[*].metadata.name}")

    assert named("node-role.kubernetes.io/etcd=true") == "n1 n2 n3"
    assert named("node-role.kubernetes.io/control-plane=true") == "cp1 n1 n2"
    annotations = rig.kube.call("GET", "/api/v1/nodes/n3")["metadata"]["annotations"]
    assert annotations["etcd.k3s.cattle.io/node-name"] == rig.etcd["n3"].name


def test_a_service_account_token_works_and_is_bound_by_rbac(rig, tmp_path):
    rig.kubectl("create", "serviceaccount", "rig-test")
    token = rig.kubectl("create", "token", "rig-test").strip()
    kubeconfig = rig.kube.write_kubeconfig(tmp_path / "kubeconfig", token=token)
    with pytest.raises(RigError, match='"system:serviceaccount:default:rig-test" cannot list'):
        rig.kubectl("--kubeconfig", kubeconfig, "get", "nodes")


def test_reset_heals_servers_and_wipes_the_catalog(rig, tmp_path):
    rig.kube.call("POST", CONFIG_MAPS, {"metadata": {"name": "k3s-etcd-snapshots"}, "data": {"a": "b"}})
    assert rig.kube.config_map() == {"a": "b"}
    bucket = rig.bucket
    rig.etcd["n2"].kill()
    rig.minio.freeze()
    assert not rig.etcd["n2"].ready()
    rig.reset(tmp_path / "next")
    assert rig.etcd["n2"].ready()
    assert rig.kube.config_map() == {}
    assert rig.bucket != bucket
    assert rig.minio.keys(rig.bucket) == []


@pytest.mark.parametrize("name", ["minio", "minio_tls", "moto"])
def test_s3_servers_keep_objects(request, name):
    server = request.getfixturevalue(name)
    bucket = server.create_bucket()
    server.client.put_object(Bucket=bucket, Key="a/b", Body=b"c")
    assert server.keys(bucket) == ["a/b"]
    assert server.read(bucket, "a/b") == b"c"


def test_a_server_that_exits_is_reported_with_its_log(tmp_path):
    class Broken(Server):
        def command(self):
            return [sys.executable, "-c", "raise SystemExit('no such flag')"]

        def ready(self):
            return False

    with pytest.raises(RigError, match=r"(?s)broken exited with 1.*no such flag"):
        Broken("broken", tmp_path / "log").start()


def test_servers_die_with_a_killed_parent(tmp_path):
    script = f"""
import pathlib, time
from coordinator.rig.s3 import Minio
print(Minio.on_loopback(pathlib.Path({str(tmp_path)!r})).start().pid, flush=True)
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        stat = Path(f"/proc/{int(parent.stdout.readline())}/stat")

        def alive():
            try:
                return stat.read_text().rpartition(") ")[2][0] != "Z"
            except (FileNotFoundError, ProcessLookupError):
                return False

        assert alive()
        parent.send_signal(signal.SIGKILL)
    wait_until(lambda: not alive(), "the orphan's death", timeout=10)


def test_the_api_client_waits_out_too_many_requests(rig, minio, monkeypatch):
    with monkeypatch.context() as patch, FaultProxy(minio.url) as proxy:
        proxy.answer(429, times=2)
        proxy.answer(404)
        patch.setattr(rig.kube, "url", proxy.url)
        assert rig.kube.records() == []
    assert [request.status for request in proxy.requests] == [429, 429, 404]


@pytest.fixture
def proxied(minio, s3_proxy, tmp_path):
    server = S3Server("proxied", tmp_path, "127.0.0.1", s3_proxy.port, None)
    server.secret_key = minio.secret_key
    return server


def test_signed_requests_pass_and_are_logged(s3_proxy, proxied):
    bucket, body = proxied.create_bucket(), os.urandom(3 << 20)
    proxied.client.put_object(Bucket=bucket, Key="a b", Body=body)
    assert proxied.client.head_object(Bucket=bucket, Key="a b")["ContentLength"] == len(body)
    assert proxied.read(bucket, "a b") == body
    seen = [(r.method, r.status) for r in s3_proxy.requests if r.path == f"/{bucket}/a b"]
    assert seen == [("PUT", 200), ("HEAD", 200), ("GET", 200)]


def test_faults_strike_only_matching_requests_and_only_so_often(s3_proxy):
    url = f"{s3_proxy.url}/minio/health/live"
    s3_proxy.answer(503, "SlowDown", when=lambda r: "x" in r.query, times=1)
    assert request("GET", url).status == 200
    assert "<Code>SlowDown</Code>" in request("GET", f"{url}?x").text
    assert request("GET", f"{url}?x").status == 200
    s3_proxy.reset(times=1)
    with pytest.raises(ConnectionResetError):
        request("GET", url)
    s3_proxy.stall(times=1)
    with pytest.raises(TimeoutError):
        request("GET", url, timeout=0.2)
    s3_proxy.slow(5, times=1)
    with pytest.raises(TimeoutError):
        request("GET", url, timeout=0.2)
    s3_proxy.refuse()
    with pytest.raises(ConnectionRefusedError):
        request("GET", url)
    s3_proxy.clear()
    assert request("GET", url).status == 200


@pytest.mark.parametrize(("response", "stored"), [(False, []), (True, ["k"])])
def test_a_hold_keeps_the_request_or_only_its_answer(minio, s3_proxy, proxied, response, stored):
    bucket = minio.create_bucket()
    hold = s3_proxy.hold(response=response)
    with ThreadPoolExecutor() as pool:
        put = pool.submit(proxied.client.put_object, Bucket=bucket, Key="k", Body=b"v")
        wait_until(lambda: hold.hits)
        assert (minio.keys(bucket), put.done()) == (stored, False)
        hold.release()
        put.result()
    assert minio.keys(bucket) == ["k"]


def test_the_api_server_can_be_cut_off_and_brought_back(rig, tmp_path):
    with TcpProxy(rig.kube.url) as proxy:
        kubeconfig = rig.kube.write_kubeconfig(tmp_path / "k", url=proxy.url)
        ask = ("--kubeconfig", kubeconfig, "get", "--raw=/livez")
        proxy.cut()
        with pytest.raises(RigError, match="refused"):
            rig.kubectl(*ask)
        proxy.restore()
        assert rig.kubectl(*ask) == "ok"
