"""`--as-of`, and the errors that point to it."""

import asyncio
import json
from datetime import timedelta

import pytest

from coordinator.core.times import format_time_ms, now
from coordinator.drills.child_process import DrillJob, verify_in_subprocess
from coordinator.journal.segment_store import SegmentStore
from coordinator.repository.storage import open_storage
from coordinator.restore import holds
from coordinator.restore.config import RestoreConfig
from coordinator.restore.older_versions import older_versions
from coordinator.rig.instance import write_config
from coordinator.status.check.hidden import check_hidden_copies
from tests.journal.helpers import Site as JournalSite
from tests.journal.helpers import state_of
from tests.support.checks import READ_POLICY, keys_under_policy
from tests.support.machines import QUICK, age_key
from tests.support.restores import Site, as_destination, flipped, follow_advice, invoke, samples, tree
from tests.support.services import loaded, save
from tests.support.versions import mark, set_versioning
from tests.support.waiting import async_wait_until, wait_until

SECRET = b"/registry/secrets/shop/password"


@pytest.fixture
def versioned(site):
    set_versioning(site.minio, site.bucket)
    return site


def listed(done):
    return [item["spec"]["snapshotName"] for item in json.loads(done.stdout)["items"]]


@pytest.mark.endurance
def test_a_snapshot_and_a_point_come_back_after_every_object_was_overwritten_and_deleted(
    make_etcd, minio, tmp_path, monkeypatch
):
    site = JournalSite(make_etcd(size=1, tls=False, extra_args=QUICK), minio, tmp_path)
    set_versioning(minio, site.bucket)
    key, recipient = age_key(tmp_path / "age.key")
    own_keys = keys_under_policy(minio, site.bucket, "f")
    site.shared |= own_keys | {"encrypt-to": recipient}

    async def work():
        first = site.live.put(SECRET, b"1")
        async with site.journaling() as coordinator:
            await site.write(coordinator, SECRET, b"2")
            saved = site.live.revision()
            name = (await save(coordinator)).snapshots[0].name
            point = await site.write(coordinator, SECRET, b"3")
            segments = SegmentStore(coordinator.storage.s3)
            await segments.merge(await segments.segments())  # Its deletes are no loss.
            last = await site.write(coordinator, SECRET, b"4")

            async def began():
                window = await site.caught_up(coordinator)
                return window.start < window.end and window.end

            assert first < saved < point < last
            assert (await check_hidden_copies(coordinator.storage.s3, 30))[0].status == "ok"
            return name, saved, point, last, await async_wait_until(began)

    with site.live:
        name, saved, point, last, end = asyncio.run(work())
        expected = {revision: site.live.state(revision) for revision in (saved, point, last)}

    spare = site.settings("spare", identity_file=key) | keys_under_policy(
        minio, site.bucket, "f", file=READ_POLICY
    )
    config, own = write_config(tmp_path / "spare.yaml", spare), minio.client_with(own_keys)

    def restored(*args, code):
        file = site.new_file()
        failed = invoke("restore", "-c", config, *args, "--to", file, "-o", "json", code=code)
        done = follow_advice(failed.stderr)
        assert "warning" not in done.stderr
        return file, json.loads(done.stdout)["snapshot"]["revision"]

    keys = minio.keys(site.bucket)
    mark()
    for one in keys:
        own.put_object(Bucket=site.bucket, Key=one, Body=b"pay up")
    assert restored(code=1)[1] == saved
    assert restored("--at-revision", point, code=1)[1] == point
    assert "--as-of" in invoke("ls", "-c", config).stderr
    for one in keys:
        own.delete_object(Bucket=site.bucket, Key=one)
    assert not minio.keys(site.bucket)
    before = minio.versions(site.bucket)

    empty = invoke("ls", "-c", config, "-o", "json")
    assert listed(empty) == []
    listing = follow_advice(empty.stderr)
    assert f"{name}.age" in listed(listing)
    assert json.loads(listing.stdout)["journal"]["windows"][-1]["last_revision"] == last
    assert state_of(restored(name, code=1)[0]) == expected[saved]
    assert state_of(restored("--at-revision", point, code=1)[0]) == expected[point] != expected[last]
    assert restored("--at-time", format_time_ms(end), code=1)[1] == last
    assert restored("--at-time", "now", code=1)[1] == last
    never = invoke("restore", "-c", config, "--at-revision", last + 1, "--to", site.new_file(), code=2)
    assert "--as-of" not in never.stderr

    # Keys that may write leave nothing either: no hold, no verdict, no proof of the key.
    write_config(config, spare | minio.settings(site.bucket, "f") | {"etcd-s3-session-token": None})
    assert restored(code=1)[1] == saved
    verified = follow_advice(invoke("verify", "-c", config, name, "--depth", "pages", code=1).stderr)
    assert "good" in verified.stdout and "warning" not in verified.stderr
    follow_advice(invoke("objects", "-c", config, "--at-revision", point, code=1).stderr)
    changes = follow_advice(invoke("history", "-c", config, "-n", "shop", "-o", "json", code=1).stderr).stdout
    assert [change["revision"] for change in json.loads(changes)["changes"]] == [saved, point, last]
    assert minio.versions(site.bucket) == before

    monkeypatch.setattr("coordinator.restore.older_versions._MOST_SEGMENTS", 1)
    unchecked = invoke("fetch", "-c", config, "latest", "--to", site.new_file(), code=1).stderr
    assert "too many versions" in unchecked and name in follow_advice(unchecked).stdout


def test_the_time_lies_after_pruning_and_before_the_first_of_the_deletes(versioned):
    site = versioned
    pruned, older, newest = site.plant(0), site.plant(1), site.plant(2, samples()[1])
    site.write_note("removing", "x", names=[pruned])
    site.remove(pruned)
    site.remove("coordinator.removing.x")
    for result in ("inconclusive", "good"):
        site.write_note("drill", newest, result=result)
    assert site.run("ls").stderr == ""
    assert "--as-of" not in site.run("fetch", "s-n1-1700000000", "--to", site.out / "x", code=1).stderr
    mark()
    site.remove(older)
    mark()
    site.remove(newest)

    assert listed(follow_advice(site.run("ls", "-o", "json").stderr)) == [older, newest]
    follow_advice(site.run("fetch", site.url(pruned), "--to", site.out / "a b", code=1).stderr)
    assert (site.out / "a b").read_bytes() == samples()[0]
    too_early = site.run("fetch", "latest", "--as-of", "1 hour ago", "--to", site.out / "b", code=1).stderr
    assert "as of 20" in too_early
    follow_advice(too_early)
    assert (site.out / "b").read_bytes() == samples()[1]

    down = {"name": "nfs", "url": f"file://{site.directory}/not-mounted"}
    site.configure(destinations=[down])  # Its error is the one that is raised.
    follow_advice(site.run("fetch", newest, "--to", site.out / "c", code=1).stderr)
    site.configure(destinations=None)

    secret = site.minio.secret_key
    warning = site.run("ls", "--etcd-s3-secret-key", secret).stderr
    assert "--etcd-s3-secret-key=(hidden)" in warning and secret not in warning


def test_damage_is_blamed_on_an_overwrite_only_if_there_was_one(versioned):
    site = versioned
    site.remove(site.plant(0))
    older, born_damaged = site.plant(1), site.plant(2, flipped(samples()[0]))
    assert "--as-of" not in site.run("fetch", "latest", "--to", site.out / "a").stderr
    assert "--as-of" not in site.run("verify", born_damaged, "--depth", "checksum", code=1).stderr

    newest = site.plant(3, samples()[1])
    mark()
    site.write(newest, flipped(samples()[1]))
    done = site.run("fetch", "latest", "--to", site.out / "b")
    assert older in done.stdout
    (site.out / "b").unlink()
    assert newest in follow_advice(done.stderr).stdout
    damaged = site.run("verify", newest, "--depth", "checksum", code=1).stderr
    assert "good" in follow_advice(damaged).stdout
    assert site.verdicts()[newest] == "damaged" and "--as-of" not in site.notes("drill")[newest]["detail"]


@pytest.mark.parametrize("command", ["restore", "fetch"])
def test_after_an_overwrite_the_advice_comes_first_and_the_store_is_not_listed_for_each_copy(
    versioned, monkeypatch, command
):
    site, listings, list_with_notes = versioned, [], holds.list_with_notes
    monkeypatch.setattr(
        holds, "list_with_notes", lambda one: listings.append(one.name) or list_with_notes(one)
    )
    intact, *lost = (site.plant(second) for second in range(7))
    mark()
    for name in lost:
        site.write(name, b"pay up")
    done = site.run(command, "latest", "--to", site.out / "a")
    said = done.stderr.splitlines()
    assert [number for number, line in enumerate(said) if "--as-of" in line] == [1] and len(said) == 5
    assert intact in done.stdout and done.stdout.count("Passed over") == 4 and "over 3 more" in done.stdout
    assert listings.count("s3") == (2 if command == "restore" else 0)
    assert set(site.notes("hold")) == ({intact, lost[-1]} if command == "restore" else set())
    (site.out / "a").unlink()
    assert lost[-1] in follow_advice(done.stderr).stdout


def test_latest_from_another_store_mentions_what_an_emptied_bucket_held(versioned):
    site = versioned
    older, newest = site.plant(0, store="local"), site.plant(1, samples()[1])
    mark()
    site.remove(newest)
    done = site.run("restore", "latest", "--to", site.out / "a")
    assert older in done.stdout
    (site.out / "a").unlink()
    assert newest in follow_advice(done.stderr).stdout
    site.plant(2, store="local")
    assert "--as-of" not in site.run("fetch", "latest", "--to", site.out / "b").stderr


def test_good_bytes_that_are_put_back_are_accepted(versioned):
    site = versioned
    (state := site.home / "state").mkdir(parents=True)
    site.configure(state_dir=state)
    name = site.plant(0)
    sidecar, good = site.read(f".metadata/{name}"), mark()
    wrong = json.dumps(json.loads(sidecar) | {"coordinator.sha256": "0" * 64})

    for number, (key, bad, right) in enumerate(
        [(name, flipped(samples()[0]), samples()[0]), (f".metadata/{name}", wrong, sidecar)]
    ):
        site.write(key, bad)
        site.run("verify", name, "--depth", "pages", code=1)
        assert "damaged" in site.run("ls", "-o", "wide").stdout
        cached = tree(state / "cache")
        assert cached
        site.run("fetch", name, "--as-of", good.isoformat(), "--to", site.out / f"then-{number}")
        assert "damaged" not in site.run("ls", "-o", "wide", "--as-of", good.isoformat()).stdout
        assert tree(state / "cache") == cached

        site.write(key, right)
        site.run("restore", name, "--to", site.out / f"now-{number}")
        assert "damaged" not in site.run("ls", "-o", "wide").stdout


def test_stores_without_versions_are_left_out(site, tmp_path):
    local = site.plant(5, store="local")
    site.plant(4)
    time = mark().isoformat()
    assert "is not versioned" in site.run("ls", "--as-of", time, code=2).stderr
    assert "no store in use is in S3" in site.run("ls", "--as-of", time, "--etcd-s3=false", code=2).stderr

    set_versioning(site.minio, site.bucket)
    done = site.run("ls", "--as-of", time, "-o", "json", "--api-url", "http://127.0.0.1:1")
    assert len(listed(done)) == 1 and local not in listed(done) and "left_out=local" in done.stderr
    for args, said in {
        ("--as-of", time, site.snapshots / local): "would be a file",
        ("--as-of", time, "latest", "--store", "local"): "name one of: s3",
        ("--as-of", "2999-01-01T00:00:00Z", "latest"): "in the future",
        ("--as-of", "2026-01-01 10:00 CST", "latest"): "several meanings",
        ("--as-of", "", "latest"): "is not a time",
    }.items():
        assert said in site.run("fetch", *args, "--to", tmp_path / "x", code=2).stderr
    site.run("fetch", local, "--as-of", time, "--to", tmp_path / "x", code=1)


def test_a_destination_is_read_as_it_stood_on_moto(moto, tmp_path):
    """Its times have whole seconds, as Amazon's do, and it lists delete markers apart from versions."""
    site = Site(moto, tmp_path)
    set_versioning(moto, site.bucket)
    name = site.plant(0)
    written = max(version["LastModified"] for version in moto.versions(site.bucket))
    wait_until(lambda: now() - written > timedelta(seconds=1))
    site.write(name, b"pay up")
    site.remove(name)
    entry = as_destination("offsite", site)
    write_config(site.config, {"data-dir": site.home, "destinations": [entry]})
    assert listed(follow_advice(site.run("ls", "-o", "json").stderr)) == [name]
    follow_advice(site.run("fetch", site.url(name), "--to", site.out / "a", code=1).stderr)
    assert (site.out / "a").read_bytes() == samples()[0]


def test_keys_that_cannot_list_versions_are_told_so(versioned, s3_proxy):
    site = versioned
    site.remove(site.plant(0))
    site.configure(etcd_s3_endpoint=s3_proxy.url)  # MinIO lets anyone list versions who may list objects.
    s3_proxy.answer(403, "AccessDenied", lambda request: "versions" in request.query)
    for args in ((), ("--as-of", "now")):
        said = site.run("fetch", "latest", *args, "--to", site.out / "x", code=1).stderr
        assert "s3:ListBucketVersions" in said and "s3:GetObjectVersion" in said


async def test_a_child_process_reads_the_same_past(versioned):
    site = versioned
    name = site.plant(0)
    mark()
    site.write(name, b"pay up")
    settings = loaded(site.settings | {"data-dir": site.home})
    async with open_storage(settings, make_state=False) as storage:
        assert await older_versions(storage.local) is None
        found = await older_versions(storage.s3, name)
    async with open_storage(settings, make_state=False, as_of=found.time) as storage:
        assert storage.remotes == list(storage.stores.values()) == [storage.s3]
        assert storage.s3.now() - found.time == timedelta(0)
        job = DrillJob(
            name, storage.s3.backend.address, "k3s", "checksum", RestoreConfig(site.out), ("info", "text")
        )
    assert (await verify_in_subprocess(job, name)).result == "good"
