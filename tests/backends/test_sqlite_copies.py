"""Copies of SQLite lie in a part of each store of their own. The stores' features must reach them there."""

import contextlib
import json
import shutil
from dataclasses import replace
from datetime import timedelta

import pytest
from botocore.exceptions import ClientError

from coordinator.backends.errors import DeniedError
from coordinator.backends.protection import Lifecycle, Protection
from coordinator.backends.s3.probe import Probe
from coordinator.backends.s3.protection import parse_lifecycle
from coordinator.core.times import format_time_ms, now
from coordinator.rig.instance import write_config
from coordinator.status.hidden_copies import HiddenCopyWatch
from tests.support.checks import (
    APPEND_ONLY_POLICY,
    LIFECYCLE,
    POLICY,
    READ_POLICY,
    deployed,
    keys_under_policy,
)
from tests.support.restores import flipped, follow_advice, invoke
from tests.support.sqlite import KineTable, SqliteHost, live_keys
from tests.support.stores import NAME, SMALL, options_for
from tests.support.versions import mark

AREA = "coordinator-sqlite/.metadata"
COPY = f"{NAME}.sqlite"
DAY = timedelta(days=1)


@pytest.fixture
def run(tmp_path):
    """Runs a command with these settings on a host on SQLite, or else on a machine that has nothing."""
    host = SqliteHost(tmp_path / "host")

    def run(settings, command, *args, on_host=False, code=0):
        own = host.settings(sqlite_file=host.database, node_name="n1")
        config = write_config(
            tmp_path / "config.yaml", (own if on_host else {"data-dir": tmp_path / "spare"}) | settings
        )
        return invoke(command, "--config", config, *args, code=code)

    with contextlib.closing(KineTable(host.database)) as table:
        table.put("/a", b"1")
        yield run


def saved(run, settings, store):
    copies = json.loads(run(settings, "save", "-o", "json", on_host=True).stdout)["snapshots"]
    return next(copy for copy in copies if copy["store"] == store)


def test_under_the_append_only_policy_a_locked_copy_outlives_a_wipe_and_is_read_as_of_before(
    run, minio, tmp_path
):
    bucket = minio.create_bucket(locked=True)
    place = minio.settings(bucket, "f")
    writer = place | keys_under_policy(minio, bucket, "f", file=APPEND_ONLY_POLICY)
    writer |= {"etcd-s3-append-only": True, "etcd-s3-lock-for": "30d"}
    reader = place | keys_under_policy(minio, bucket, "f", file=READ_POLICY)
    copy = saved(run, writer, "s3")
    key = f"f/{AREA}/{copy['name']}"
    assert copy["location"] == f"s3://{bucket}/{key}"
    assert "the store is append-only" in run(writer, "delete", copy["name"], on_host=True).stdout
    (version,) = (one for one in minio.versions(bucket) if one["Key"] == key)
    with pytest.raises(ClientError, match="WORM"):
        minio.client.delete_object(Bucket=bucket, Key=key, VersionId=version["VersionId"])

    before = format_time_ms(mark())
    for one in minio.keys(bucket):
        minio.client.put_object(Bucket=bucket, Key=one, Body=b"ruined")
        minio.client.delete_object(Bucket=bucket, Key=one)
    assert copy["name"] in run(reader, "ls", "--as-of", before).stdout
    run(reader, "restore", copy["location"], "--as-of", before, "--to", tmp_path / "by-url.db")
    follow_advice(run(reader, "restore", "latest", "--to", tmp_path / "advised.db", code=1).stderr)
    assert live_keys(tmp_path / "by-url.db")[b"/a"] == live_keys(tmp_path / "advised.db")[b"/a"] == b"1"


@pytest.mark.parametrize("folder", ["", "a/b"])
def test_a_copys_url_names_its_bucket_and_folder(run, minio, bucket, folder, tmp_path):
    url = saved(run, minio.settings(bucket, folder), "s3")["location"]
    server = {k: v for k, v in minio.settings(bucket).items() if not k.endswith(("bucket", "folder"))}
    said = run(server, "verify", url, "--depth", "pages").stdout.split()
    assert said[:4] == ["Copy:", url, "Result:", "good"]


def test_under_the_usual_policy_a_copy_is_deleted_with_its_sidecar(run, minio, bucket):
    settings = minio.settings(bucket, "f") | keys_under_policy(minio, bucket, "f", file=POLICY)
    name = saved(run, settings, "s3")["name"]
    both = {f"f/{AREA}/{name}", f"f/.metadata/{name}"}
    assert both <= set(minio.keys(bucket))
    run(settings, "delete", name, on_host=True)
    assert both.isdisjoint(minio.keys(bucket))


@pytest.mark.parametrize("moved", [False, True])
def test_a_file_in_a_directory_destination_is_checked_against_its_sidecar(run, tmp_path, moved):
    (share := tmp_path / "share").mkdir()
    settings = {"destinations": [{"name": "nas", "url": f"file://{share}"}]}
    name = saved(run, settings, "nas")["name"]
    if moved:  # As when the disk is mounted on a machine that has no settings.
        share, settings = shutil.move(share, tmp_path / "mounted"), {}
    file = share / AREA / name
    run(settings, "verify", file, "--depth", "checksum")
    file.write_bytes(flipped(file.read_bytes()))
    assert "SHA-256" in run(settings, "verify", file, "--depth", "checksum", code=1).output


async def test_the_search_finds_a_copy_that_somebody_else_has_deleted(make_s3, minio, put):
    store = make_s3(minio, bucket := minio.create_bucket(versioned=True))
    await put(store, name=COPY)

    async def hidden():
        watch = HiddenCopyWatch(store)
        await watch.update(await store.list(), Protection(versioned=True, lifecycle=Lifecycle()))
        return watch.found.count if watch.found else 0

    assert await hidden() == 0
    mark()
    minio.client.delete_object(Bucket=bucket, Key=f"prod/{AREA}/{COPY}")
    assert await hidden() == 1


@pytest.mark.parametrize("append_only", [False, True])
async def test_what_an_interrupted_upload_left_is_swept_and_a_whole_copy_stays(
    make_s3, moto, put, append_only
):
    store, dead = make_s3(moto, bucket := moto.create_bucket()), "on-demand-n1-1729894290.sqlite"
    store.config = replace(store.config, append_only=append_only)
    await put(store, name=COPY)
    moto.client.create_multipart_upload(Bucket=bucket, Key=f"prod/{AREA}/{dead}")
    await store.sweep(now() + 2 * DAY)
    assert "Uploads" not in moto.client.list_multipart_uploads(Bucket=bucket)
    assert [(copy.size, bool(copy.origin)) for copy in await store.list()] == [(len(SMALL), True)]


@pytest.mark.parametrize("prefix", ["prod/coordinator-sqlite/", f"prod/{AREA}/", f"prod/{AREA}/on-demand"])
def test_lifecycle_rules_that_reach_the_copies_count(prefix):
    rules = deployed(LIFECYCLE, "bucket", "prod")["Rules"]
    rules.append({"Status": "Enabled", "Prefix": prefix, "Expiration": {"Days": 1}})
    assert parse_lifecycle(rules, "prod/", now()) == Lifecycle(DAY, 35 * DAY, 35 * DAY, 3 * DAY)


async def test_only_a_host_on_sqlite_is_checked_for_the_right_to_list_them(minio, bucket, proxy):
    proxy.answer(403, "AccessDenied", lambda request: "coordinator-sqlite" in str(request.query))
    options = options_for(minio, bucket, endpoint=proxy.endpoint)
    for datastore, outcome in (("etcd", contextlib.nullcontext()), ("sqlite", pytest.raises(DeniedError))):
        probe = Probe(options, datastore=datastore)
        with outcome:
            await probe.list()
        await probe.close()
