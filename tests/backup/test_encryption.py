"""Encrypted copies: age, server-side encryption, storage classes and Object Lock."""

import base64
import subprocess

import pyrage
import pytest

from coordinator.backends.s3 import upload
from coordinator.backup import save as saving
from coordinator.cli.running import restorer
from coordinator.core.errors import TransientError, UsageError
from coordinator.restore.decryption import load_identities
from coordinator.retention.models import HoldRequest, PruneRequest
from coordinator.rig import binaries
from coordinator.rig.s3 import Minio
from coordinator.status.key_proof import KeyProofGauge
from tests.support.catalog import failure_records
from tests.support.drills import damage, drill, save_one, shown, verify
from tests.support.metrics import metric
from tests.support.retention import left
from tests.support.services import coordinator_with, loaded, save

KEY = pyrage.x25519.Identity.generate()
PUBLIC = str(KEY.to_public())


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "key").write_text(f"# a comment\n{KEY}\n")
    return tmp_path / "key"


@pytest.fixture(scope="module")
def kms_minio(tmp_path_factory):
    server = Minio.on_loopback(tmp_path_factory.mktemp("kms"))
    server.env["MINIO_KMS_SECRET_KEY"] = "backups:" + base64.b64encode(bytes(range(32))).decode()
    with server:
        yield server


def opened_by_age(rig, name, key_file):
    stored = rig.minio.read(rig.bucket, f"{rig.folder}/{name}.age")
    command = [binaries.find("age"), "--decrypt", "--identity", key_file]
    return subprocess.run(command, input=stored, capture_output=True, check=True).stdout


@pytest.mark.parametrize("zipped", [False, True])
async def test_the_age_tool_opens_a_copy_of_several_parts(rig, large_etcd, key_file, monkeypatch, zipped):
    monkeypatch.setattr(upload, "PART_SIZE", 5 << 20)
    recipients = f"{pyrage.x25519.Identity.generate().to_public()},{PUBLIC}"
    settings = rig.settings(extra=large_etcd.settings(), encrypt_to=recipients, etcd_snapshot_compress=zipped)
    async with coordinator_with(settings) as coordinator:
        name = await save_one(coordinator)
    assert (left(rig, "s3"), name.endswith(".zip")) == ({f"{name}.age"}, zipped)
    assert "-" in rig.minio.client.head_object(Bucket=rig.bucket, Key=f"{rig.folder}/{name}.age")["ETag"]
    assert opened_by_age(rig, name, key_file) == (rig.snapshot_dir() / name).read_bytes()
    [finding] = await verify(settings | {"identity-file": key_file}, name, "pages", "s3")
    assert (finding.result, finding.summary.keys) == ("good", 6)


@pytest.mark.endurance
async def test_all_but_looking_inside_works_without_the_private_key(rig, tmp_path):
    settings = rig.settings(encrypt_to=PUBLIC, etcd_snapshot_retention=1, etcd_binary=tmp_path / "absent")
    async with coordinator_with(settings) as coordinator:
        held, _, newest, bad = [await save_one(coordinator) for _ in range(4)]
        damage(rig, f"{bad}.age", "flipped bit", ["s3"])
        await drill(coordinator)
        assert shown(rig, "s3", f"{bad}.age")["drill-result"] == "damaged"
        record = shown(rig, "s3", f"{newest}.age")
        assert (record["ready"], record["drill-result"], record["drill-depth"]) == (False, "good", "checksum")
        assert "encrypted" in record["not-ready"]
        assert "--identity-file" in record["drill-detail"]
        assert [shown(rig, "local", newest)[fact] for fact in ("ready", "drill-depth")] == [True, "pages"]
        assert await coordinator.reconciler.reconcile() == 0

        await coordinator.retention.hold(held, HoldRequest())
        await coordinator.retention.delete(bad)
        await coordinator.retention.prune(PruneRequest())
        assert left(rig, "s3") == {f"{held}.age", f"{newest}.age"}
        await coordinator.retention.release(f"{held}.age")
        await coordinator.retention.delete(f"{held}.age")
        copies, _ = await coordinator.storage.copies()
        assert {copy.name for copy in copies} == {newest, f"{newest}.age"}
    assert len(rig.kube.records()) == 2
    assert set(rig.kube.config_map()) == {f"local-{newest}", f"s3-{newest}.age"}


def stores_copy_or_removes_sidecar(request):
    return request.method == ("DELETE" if ".metadata" in request.path else "PUT")


MOMENTS = ["before the upload", "after the sidecar", "after the upload"]


@pytest.mark.parametrize("moment", MOMENTS)
async def test_a_late_upload_ends_in_one_encrypted_copy(rig, key_file, monkeypatch, moment, proxy):
    deliver = saving.deliver

    async def lose_the_outcome(store, *arguments):
        copy = await deliver(store, *arguments)
        if store.name == "s3":
            raise TransientError("as if the process had died here")
        return copy

    settings = rig.settings(encrypt_to=PUBLIC, etcd_s3_endpoint=proxy.endpoint)
    if moment == "after the upload":
        monkeypatch.setattr(saving, "deliver", lose_the_outcome)
    elif moment == "after the sidecar":
        proxy.answer(403, "AccessDenied", stores_copy_or_removes_sidecar)
    else:
        proxy.answer(403, "AccessDenied")
    async with coordinator_with(settings) as first:
        await save(first, nodes=["n1"])
    assert len(rig.minio.keys(rig.bucket)) == MOMENTS.index(moment)
    proxy.clear()
    async with coordinator_with(settings) as second:
        assert await second.replicator.catch_up()
    [name] = left(rig, "local")
    assert left(rig, "s3") == {f"{name}.age"}
    assert opened_by_age(rig, name, key_file) == (rig.snapshot_dir() / name).read_bytes()
    assert not failure_records(rig)
    assert (await verify(rig.settings(kube=False), name, "checksum", "s3"))[0].result == "good"


async def test_old_plain_and_new_encrypted_copies_come_back_side_by_side(rig, key_file, tmp_path):
    saved = []
    for recipient in (None, PUBLIC):
        async with coordinator_with(rig.settings(kube=False, encrypt_to=recipient)) as coordinator:
            saved.append(await save_one(coordinator))
    async with restorer(loaded(rig.settings("elsewhere", kube=False, identity_file=key_file))) as recovery:
        for asked, name in zip((saved[0], "latest"), saved, strict=True):
            await recovery.fetch(asked, tmp_path / name)
            assert (tmp_path / name).read_bytes() == (rig.snapshot_dir() / name).read_bytes()


async def test_a_wrong_key_fails_the_rehearsal_but_is_not_taken_for_damage(rig, key_file):
    other = pyrage.x25519.Identity.generate().to_public()
    settings = rig.settings(kube=False, encrypt_to=other, identity_file=key_file)
    async with coordinator_with(settings) as coordinator:
        name = await save_one(coordinator)
        [finding] = await verify(settings, name, None, "s3")
        assert finding.result == "inconclusive"
        assert "identity-file does not open" in finding.detail
        with pytest.raises(UsageError, match="does not open"):
            await verify(settings, name, "pages", "s3")
        assert not any(copy.damaged for copy in (await coordinator.storage.copies())[0])
    assert (await verify(settings, name, "checksum", "s3"))[0].result == "good"
    damage(rig, f"{name}.age", "truncated", ["s3"])
    assert (await verify(settings, name, "checksum", "s3"))[0].result == "damaged"


def test_keys_in_the_wrong_place_are_refused_and_not_repeated(key_file):
    with pytest.raises(UsageError, match="private key") as refusal:
        loaded({"encrypt-to": KEY})
    key_file.write_text(str(KEY)[:-1])
    with pytest.raises(UsageError, match="must hold AGE-SECRET-KEY") as other:
        load_identities(key_file)
    assert str(KEY)[20:40] not in f"{refusal.value} {other.value}"


@pytest.mark.parametrize(
    ("part_size", "sse", "kind"),
    [(32, {"etcd-s3-sse": "aes256"}, "AES256"), (5, {"etcd-s3-sse-kms-key-id": "backups"}, "aws:kms")],
    ids=["single", "multipart"],
)
async def test_a_locked_bucket_takes_every_object_with_its_encryption_and_class(
    rig, large_etcd, kms_minio, monkeypatch, part_size, sse, kind
):
    monkeypatch.setattr(upload, "PART_SIZE", part_size << 20)
    client, bucket = kms_minio.client, f"locked-{part_size}"
    client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}}
    client.put_object_lock_configuration(Bucket=bucket, ObjectLockConfiguration=lock)
    extra = large_etcd.settings() | kms_minio.settings(bucket, "f") | sse
    settings = rig.settings(extra=extra, kube=False, etcd_s3_storage_class="reduced_redundancy")
    async with coordinator_with(settings) as coordinator:
        name, deleted = await save_one(coordinator), await save_one(coordinator)
        for _ in range(2):  # The second result replaces the first.
            assert (await verify(settings, name, "checksum", "s3"))[0].result == "good"
        assert not (await coordinator.retention.hold(name, HoldRequest())).errors
        assert not (await coordinator.retention.delete(deleted)).errors
    keys = kms_minio.keys(bucket)
    assert len(keys) == 5, keys  # The copy, its sidecar, its drill, its hold, and the other's marker.
    for key in keys:
        head = client.head_object(Bucket=bucket, Key=key)
        assert (head["ObjectLockMode"], head["ServerSideEncryption"]) == ("COMPLIANCE", kind), key
        assert head.get("SSEKMSKeyId", "").endswith("backups") == (kind == "aws:kms")
        assert head.get("StorageClass") == ("REDUCED_REDUNDANCY" if key == f"f/{name}" else None)
        assert ("-" in head["ETag"]) == (key == f"f/{name}" and part_size == 5)


async def test_the_gauge_is_up_until_a_drill_has_opened_a_copy(rig, key_file, tmp_path):
    settings = rig.settings(
        kube=False, encrypt_to=PUBLIC, identity_file=key_file, etcd_binary=tmp_path / "no"
    )
    async with coordinator_with(settings) as coordinator:
        gauge = KeyProofGauge(coordinator.storage.stores.values(), coordinator.metrics)
        await save_one(coordinator)
        assert await gauge.measure() and metric(coordinator, "encryption_key_unproven") == 1
        await drill(coordinator)
        assert await gauge.measure() and metric(coordinator, "encryption_key_unproven") == 0
