"""The checks of S3 and Kubernetes rights, and that the documented ones are enough, with nothing to spare."""

import asyncio
from types import SimpleNamespace

import pytest

from coordinator.api.verify import verify_snapshot
from coordinator.catalog import crd
from coordinator.core.times import now
from coordinator.kube.api import KubeApi
from coordinator.kube.permissions import permissions
from coordinator.retention.models import HoldRequest, PruneRequest
from coordinator.rig.kube import CONFIG_MAPS
from coordinator.status.check.kubernetes import check_kubernetes
from coordinator.status.check.s3 import check_s3
from tests.support import FaultProxy
from tests.support.catalog import assert_agreement
from tests.support.checks import POLICY, Account, having, keys_under_policy, s3_actions
from tests.support.faults import uploads
from tests.support.services import configured, coordinator_with, save


@pytest.fixture
def store(minio):
    """A new bucket, without the cost of a whole rig."""
    return SimpleNamespace(minio=minio, bucket=minio.create_bucket(), folder="prod")


async def check(store, extra, **options):
    settings = configured(store.minio.settings(store.bucket, store.folder) | extra).settings
    return await check_s3(settings.s3_options(), **options)


@pytest.mark.parametrize("action", s3_actions())
async def test_a_missing_action_is_named_and_no_other(store, action):
    """This includes a key that may do all but delete, under which snapshots would pile up unnoticed."""
    findings = await check(store, keys_under_policy(store.minio, store.bucket, store.folder, action))
    bad = having(findings, "warning", "failed")
    assert {f.remedy.split()[1] for f in bad.values() if f.check != "probe"} == {action}
    assert bool(having(findings, "failed")) == ("Multipart" not in action)
    assert not uploads(store)
    left = store.minio.keys(store.bucket)
    if action == "s3:DeleteObject":
        (key,) = left
        assert (
            key.startswith(f"{store.folder}/.metadata/coordinator.check.") and key in bad["s3: probe"].detail
        )
    else:
        assert not left and "s3: probe" not in bad


async def test_the_policy_covers_no_other_folder(store):
    keys = keys_under_policy(store.minio, store.bucket, store.folder)
    findings = await check(store, keys | {"etcd-s3-folder": f"{store.folder}2"})
    assert having(findings, "failed").keys() == {"s3: put", "s3: multipart", "s3: delete"}


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ({"etcd-s3-secret-key": "a-wrong-secret"}, "etcd-s3-secret-key"),
        ({"etcd-s3-bucket": "absent"}, "create the bucket"),
    ],
)
async def test_a_fault_of_the_whole_store_is_one_finding(store, wrong, remedy):
    (finding,) = await check(store, wrong)
    assert finding.status == "failed" and remedy in finding.remedy
    assert "a-wrong-secret" not in finding.model_dump_json()


async def test_a_store_without_conditional_writes_gets_a_warning(store, s3_proxy):
    s3_proxy.answer(501, "NotImplemented", lambda request: "if-none-match" in request.headers)
    findings = await check(store, {"etcd-s3-endpoint": s3_proxy.url})
    assert {name: f.status for name, f in having(findings, "warning", "failed").items()} == {
        "s3: conditional write": "warning"
    }


async def test_a_store_that_hangs_midway_is_given_up_and_cleaned(store, s3_proxy):
    def is_download(request):
        return request.method == "GET" and "coordinator.check." in request.path

    s3_proxy.hold(is_download)
    findings = await check(store, {"etcd-s3-endpoint": s3_proxy.url}, timeout=3)
    assert having(findings, "failed").keys() == {"s3: connection"}
    assert "did not finish get" in findings[0].detail
    assert not store.minio.keys(store.bucket)


@pytest.fixture
def several_parts(rig, small_parts):
    for index in range(5):
        rig.etcdctl("put", f"/filler/{index}", input="x" * (1 << 20))
    yield
    rig.etcdctl("del", "--prefix", "/filler/")


@pytest.mark.endurance
async def test_the_whole_job_runs_with_the_least_rights(rig, tmp_path, several_parts):
    account = Account(rig.kube, tmp_path)
    account.grant(permissions("k3s", crd_missing=True))
    keys = keys_under_policy(rig.minio, rig.bucket, rig.folder)
    with FaultProxy(rig.minio.url) as proxy:
        settings = rig.settings(
            extra=keys, kubeconfig=account.kubeconfig, etcd_snapshot_retention=1, etcd_s3_endpoint=proxy.url
        )
        async with coordinator_with(settings) as coordinator:
            retention, s3 = coordinator.retention, coordinator.storage.s3
            first = await save(coordinator, nodes=["n1"])
            assert (first.status, first.catalog) == ("ok", "published")
            old = first.snapshots[0].name
            assert await s3.stat("absent-n1-1700000000") is None  # 404, where a lesser policy gets 403.

            # Neither the upload nor its abort gets through, which leaves both to replication.
            proxy.answer(400, "Refused", lambda request: "uploadId" in request.query)
            second = await save(coordinator, nodes=["n1"])
            new = second.snapshots[0].name
            assert second.status != "ok" and uploads(rig)
            proxy.clear()
            assert await coordinator.replicator.catch_up()
            assert not uploads(rig)
            await s3.sweep(now())
            assert "-" in rig.minio.client.head_object(Bucket=rig.bucket, Key=f"{rig.folder}/{new}")["ETag"]
            listing = await coordinator.listing()
            assert (len(listing.items), listing.errors) == (4, [])
            (finding,) = await verify_snapshot(coordinator.settings, new, "checksum", "s3", None)
            assert finding.result == "good"

            assert actions(await retention.hold(old, HoldRequest())) == {(old, "held")}
            assert actions(await retention.prune(PruneRequest())) == {(old, "kept"), (new, "kept")}
            assert actions(await retention.release(old)) == {(old, "released")}
            assert actions(await retention.prune(PruneRequest())) == {(old, "removed"), (new, "kept")}
            await coordinator.catalog.queue.flush()
            assert_agreement(rig)
            assert actions(await retention.delete(new)) == {(new, "removed")}
            assert not await s3.list() and not rig.kube.records() and rig.kube.events()
        assert 403 not in {request.status for request in proxy.requests}


def actions(report):
    assert not report.errors and not report.warnings
    return {(verdict.name, verdict.action) for verdict in report.copies}


def test_the_manual_shows_the_policy_that_is_tested():
    assert POLICY.read_text() in (POLICY.parents[1] / "docs" / "s3.md").read_text()


@pytest.mark.endurance
async def test_each_missing_permission_is_named_and_no_other(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(crd, "PLURAL", "notinstalled")  # The shared rig may have the real one.
    secrets = "/api/v1/namespaces/kube-system/secrets"
    secret = {"metadata": {"name": "check-s3"}, "stringData": {"etcd-s3-endpoint-ca-name": "check-ca"}}
    rig.kube.call("POST", secrets, secret)
    rig.kube.call("POST", CONFIG_MAPS, {"metadata": {"name": "check-ca"}})
    needed = permissions("k3s", crd_missing=True, s3_secret="check-s3", s3_ca_configmap="check-ca")
    account = Account(rig.kube, tmp_path)
    configuration = configured(
        rig.settings(s3=False, kubeconfig=account.kubeconfig, etcd_s3_config_secret="check-s3")
    )
    api = KubeApi(account.kubeconfig)
    try:
        await api.connect()
        for missing in [*needed, None]:
            account.grant([permission for permission in needed if permission != missing])
            expected = {f"kubernetes: {missing}"} if missing else set()
            for _ in range(100):
                findings = await check_kubernetes(configuration, api)
                if having(findings, "failed").keys() == expected:
                    break
                await asyncio.sleep(0.05)
            assert having(findings, "failed").keys() == expected
        assert len(having(findings, "ok")) == len(needed) + 1
        rig.kube.call("DELETE", f"{secrets}/check-s3")
        assert having(await check_kubernetes(configuration, api), "failed").keys() == {
            "kubernetes: etcd-s3-config-secret"
        }
    finally:
        await api.close()
        rig.kube.call("DELETE", f"{CONFIG_MAPS}/check-ca")
