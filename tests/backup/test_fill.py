"""A destination that is added later is filled from the disk and from the other remotes, once."""

import hashlib
import json
from dataclasses import replace
from datetime import timedelta

import pyrage
import pytest
from structlog.testing import capture_logs

from coordinator.backends.backend import PutOptions
from coordinator.backends.memory import MemoryBackend
from coordinator.backup.fill import Fill
from coordinator.config.repositories import Policy, RepositoryConfig
from coordinator.core.errors import PermanentError, TransientError
from coordinator.core.times import now
from coordinator.repository.note_types import Hold, Suspicion
from coordinator.repository.notes import list_with_notes
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import Stamp, encode_sidecar
from coordinator.retention.models import HoldRequest, PruneRequest
from tests.support.faults import files
from tests.support.services import NODE, coordinator_on, coordinator_with, destination, save

OLD_KEY, NEW_KEY = (pyrage.x25519.Identity.generate() for _ in range(2))
TODAY = now()


def store(name, policy=None, key=None, **config):
    recipients = (str(key.to_public()),) if key else ()
    return Repository(MemoryBackend(), RepositoryConfig(name, policy or Policy(0), recipients, **config))


def name_of(days_ago, node="n1"):
    return f"auto-{node}-{int((TODAY - timedelta(days=days_ago)).timestamp())}"


def content_of(name):
    return f"the secrets of {name}".encode() * 1000


async def plant(target, origin, days_ago, node="n1", key=None):
    """Store a scheduled copy from some days ago, encrypted to `key`, and return its name without `.age`."""
    name, backend = name_of(days_ago, node), target.backend
    content = pyrage.encrypt(content_of(name), [key.to_public()]) if key else content_of(name)
    earlier = {"revision_at_least": 1, "read_began": 0, "read_ended": 0, "database_size": 0}
    origin = replace(origin, prefix="auto", node=node, round=f"r{days_ago}", trigger="scheduled", **earlier)
    sidecar = Stamp(origin, {"extra": "kept"}).metadata(hashlib.sha256(content).hexdigest(), len(content))
    stored = name + (".age" if key else "")
    await backend.put(backend.metadata_key(stored), encode_sidecar(sidecar), PutOptions())
    if target.directory:
        (target.directory / stored).write_bytes(content)
    else:
        await backend.put(backend.key(stored), content, PutOptions())
    return name


@pytest.fixture
def settings(etcd, tmp_path):
    return coordinator_on(etcd, tmp_path).settings


@pytest.fixture
async def origin(settings):
    """The origin of a real snapshot of the cluster, which is deleted again."""
    async with coordinator_with(settings) as coordinator:
        await save(coordinator, nodes=["n1"])
        [copy] = await coordinator.storage.local.list()
        await coordinator.storage.local.delete(copy.name)
    return copy.origin


def watch(target):
    """Return the list that gets the name of each upload to a memory store."""
    uploads = []

    async def note(operation, key):
        uploads.extend([key.removesuffix(".age")] if operation == "upload" else [])

    target.backend.intercept = note
    return uploads


async def backfill(settings, *stores):
    """Make two passes in a new process, and return its warnings about the fill."""
    with capture_logs() as logs:
        async with coordinator_with(settings, extra=stores) as coordinator:
            for _ in range(2):
                for one in coordinator.replicator.destinations:
                    one.next_backfill = 0
                assert await coordinator.replicator.catch_up()
    return [line for line in logs if "new store" in line["event"] and line["log_level"] == "warning"]


@pytest.mark.endurance
async def test_a_new_destination_gets_what_its_policy_keeps_from_the_disk_and_from_s3(
    settings, origin, minio
):
    settings |= minio.settings(minio.create_bucket()) | {"etcd-s3-retention": 30}
    async with coordinator_with(settings) as before:
        local, s3 = before.storage.local, before.storage.s3
        for days in range(1, 16):
            for target in (local, s3) if days <= 3 else (s3,):
                await plant(target, origin, days)
        await plant(local, origin, 20)  # It was deleted from S3 long ago, and must not come back there.
        await local.notes.put(name_of(20), Hold())
        await s3.notes.put(name_of(15), Hold(until=TODAY + timedelta(days=1)))
        await s3.notes.put(name_of(5), Suspicion(reason="outvoted"))
        (local.directory / name_of(2)).write_bytes(content_of(name_of(2)).upper())
        await s3.backend.put(name_of(6), content_of(name_of(6)).upper(), PutOptions())
        in_s3 = {copy.name for copy in await s3.list()}

    entry = destination("new", minio, retention=2, keep_daily=9, encrypt_to=[str(NEW_KEY.to_public())])
    settings["destinations"], bucket = json.dumps([entry]), entry["url"].removeprefix("s3://")
    [said] = await backfill(settings)
    assert (said["newest"], said["reason"]) == (
        name_of(6),
        "the copy in S3 does not match its sidecar's hash",
    )
    async with coordinator_with(settings) as after:
        copies = {c.name.removesuffix(".age"): c for c in await list_with_notes(after.storage.stores["new"])}
        assert {copy.name for copy in await after.storage.s3.list()} == in_s3
        assert await after.replicator.reasons() == [] and not await after.intents.paths()

    # The suspect copy and the damaged one use up none of the nine days.
    assert copies.keys() == set(map(name_of, (1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 15, 20)))
    assert {name for name, copy in copies.items() if copy.hold} == {name_of(15), name_of(20)}
    assert {name for name, copy in copies.items() if copy.suspicion} == {name_of(5)}
    for name, copy in copies.items():
        stored = minio.read(bucket, f"{name}.age")
        assert pyrage.decrypt(stored, [NEW_KEY]) == content_of(name)
        assert (copy.sha256, copy.metadata["extra"]) == (hashlib.sha256(stored).hexdigest(), "kept")


@pytest.mark.parametrize(
    ("key", "identity", "why_not"),
    [
        (OLD_KEY, None, ""),
        (NEW_KEY, OLD_KEY, ""),
        (None, OLD_KEY, ""),
        (NEW_KEY, None, "identity-file is not set"),
        (None, None, "identity-file is not set"),
        (NEW_KEY, NEW_KEY, "no key in identity-file opens"),
    ],
    ids=["same keys", "encrypted anew", "decrypted", "other keys", "no keys", "wrong identity"],
)
async def test_an_encrypted_copy_needs_the_same_recipients_or_the_identity(
    settings, origin, tmp_path, key, identity, why_not
):
    old, new = store("old", key=OLD_KEY), store("new", key=key)
    name = await plant(old, origin, 10, key=OLD_KEY)
    if identity:
        settings["identity-file"] = tmp_path / "identity"
        settings["identity-file"].write_text(str(identity))
    said = await backfill(settings, old, new)
    stored = [new.backend.objects[copy.name].content for copy in await new.list()]
    if why_not:
        assert (stored, [why_not in line["reason"] for line in said]) == ([], [True])
    else:
        assert ([pyrage.decrypt(one, [key]) if key else one for one in stored], said) == (
            [content_of(name)],
            [],
        )


async def test_nothing_comes_back_after_a_delete_or_the_expiry_by_a_lifecycle_rule(settings, origin):
    old, new = store("old", append_only=True), store("new", append_only=True)
    newer, deleted, older = [await plant(old, origin, days) for days in (10, 11, 12)]
    async with coordinator_with(settings, extra=[old]) as coordinator:
        await coordinator.retention.delete(deleted)
    uploads = watch(new)
    await backfill(settings, old, new)
    assert uploads == [newer, older]

    new.backend.objects.clear()  # The lifecycle rule takes the note too.
    await backfill(settings, old, new)
    # A week later the state directory has forgotten the uploads, and the note has expired again.
    async with coordinator_with(settings) as coordinator:
        notes = coordinator.storage.local.notes
        for label in await notes.all(Fill):
            await notes.put(label, Fill(began=TODAY - timedelta(days=7)))
        (coordinator.intents.state_directory / "no-backfill.json").unlink()
    new.backend.objects.clear()
    await backfill(settings, old, new)
    assert uploads == [newer, older]


async def test_peers_share_the_fill_and_upload_nothing_twice(etcd, origin, tmp_path):
    old, new = store("old"), store("new", key=NEW_KEY)
    names = {node: await plant(old, origin, 10, node) for node in ("n1", "n2", "n3")}
    names["gone"] = await plant(old, origin, 11, "gone")
    uploads = watch(new)
    for node, expected in (("n2", ["n2"]), ("n1", ["n1", "gone"]), ("n3", ["n3"])):
        await backfill(coordinator_on(etcd, tmp_path / node, node_name=node, **NODE).settings, old, new)
        assert uploads == [names[one] for one in expected]
        uploads.clear()


async def test_a_destination_that_is_down_keeps_few_local_copies_and_gets_the_rest_from_another(
    settings, tmp_path
):
    async def down(*_):
        raise TransientError("it is down")

    other, behind = store("other"), store("behind", Policy(4))
    settings |= {"etcd-snapshot-retention": 1}
    async with coordinator_with(settings, extra=[other, behind]) as coordinator:
        etcd_id = (await coordinator.rosters.current()).cluster.etcd_id
        await behind.notes.put(etcd_id, Fill())  # It is not new.
        behind.backend.intercept, names = down, []
        for number in range(5):
            round_ = await save(coordinator, nodes=["n1"], tick=TODAY + timedelta(seconds=number))
            names.append(round_.snapshots[0].name)
            assert await coordinator.prune_after_round(round_, "local") == []
        assert sorted(files(tmp_path / "snapshots")) == names[-2:]

        behind.backend.intercept = None
        for one in coordinator.replicator.destinations:
            one.wake.clear()
        assert await coordinator.replicator.catch_up()
        assert [copy.name for copy in await behind.list()] == names[1:]
        [reason] = await coordinator.replicator.reasons()
        assert f"The upload of {names[0]} to behind was given up" in reason.text
        await coordinator.prune_after_round(round_, "local")
        assert sorted(files(tmp_path / "snapshots")) == names[-1:]


async def holds_in(target):
    return {copy.name: copy.hold and copy.hold.reason for copy in await list_with_notes(target)}


def fail_once(target, error, operation, part):
    """Make the first such operation on a key that contains `part` raise `error`."""
    errors = [error]

    async def intercept(called, key):
        if errors and called == operation and part in key:
            raise errors.pop()

    target.backend.intercept = intercept


async def two_passes(coordinator):
    """Return whether the first pass finished. The second must."""
    results = []
    for _ in range(2):
        for one in coordinator.replicator.destinations:
            one.next_backfill = 0
        results.append(await coordinator.replicator.catch_up())
    assert results[1]
    return results[0]


async def test_a_hold_that_only_another_remote_has_survives_a_failed_first_try(settings, origin):
    old, new = store("old"), store("new")
    async with coordinator_with(settings, extra=[old, new]) as coordinator:
        for target in (coordinator.storage.local, old):
            name = await plant(target, origin, 10)
        await old.notes.put(name, Hold())  # As a command on another machine sets it.
        fail_once(new, TransientError("it is down"), "put", "coordinator.hold.")
        assert not await two_passes(coordinator)
    assert await holds_in(new) == {name: "held until released"}


async def test_a_hold_that_is_set_during_the_transfer_reaches_the_new_store(settings, origin):
    old, new = store("old"), store("new")
    name = await plant(old, origin, 10)
    async with coordinator_with(settings, extra=[old, new]) as coordinator:

        async def hold_during_upload(operation, _):
            if operation == "upload":
                await coordinator.retention.hold(name, HoldRequest())

        new.backend.intercept = hold_during_upload
        assert await two_passes(coordinator)
    assert await holds_in(new) == {name: "held until released"}


async def test_a_hold_that_cannot_be_read_is_not_replaced_by_a_shorter_one(settings, origin):
    """Only a denied read means write-only credentials."""
    new = store("new")
    async with coordinator_with(settings, extra=[new]) as coordinator:
        name = await plant(local := coordinator.storage.local, origin, 10)
        await local.notes.put(name, Hold(until=TODAY + timedelta(days=1)))
        await new.notes.put(name, Hold())
        fail_once(new, PermanentError("the request is malformed"), "get", "coordinator.hold.")
        await two_passes(coordinator)
    assert await holds_in(new) == {name: "held until released"}


@pytest.mark.parametrize("command", ["prune", "delete"])
async def test_what_was_removed_from_one_remote_alone_is_filled_from_another(settings, origin, command):
    short, long, new = store("short", Policy(1)), store("long"), store("new")
    for target in (short, long):
        names = [await plant(target, origin, days) for days in (11, 10)]
    async with coordinator_with(settings, extra=[short, long]) as coordinator:
        if command == "prune":
            await coordinator.retention.prune(PruneRequest(scheduled=True))
        else:
            await coordinator.retention.delete(names[0], "short")
    await backfill(settings, short, long, new)
    assert (list(await holds_in(short)), list(await holds_in(new))) == (names[1:], names)


@pytest.mark.parametrize("scheduled", [True, False], ids=["after a round", "on request"])
async def test_pruning_during_a_fill(settings, origin, scheduled):
    """Scheduled pruning spares what the fill has yet to reach. No upload that still runs is given up."""
    new, seen = store("new", Policy(10)), []
    async with coordinator_with(settings | {"etcd-snapshot-retention": 2}) as before:
        names = [await plant(before.storage.local, origin, days) for days in (4, 3, 2)]
    async with coordinator_with(settings | {"etcd-snapshot-retention": 2}, extra=[new]) as coordinator:
        local, round_ = coordinator.storage.local, await save(coordinator, nodes=["n1"], tick=TODAY)

        async def prune_during_upload(operation, key):
            if (operation, key) == ("upload", names[2]) and scheduled:
                assert await coordinator.prune_after_round(round_, "local") == []
            elif (operation, key) == ("put", names[0]) and not scheduled:
                seen.extend((await coordinator.retention.prune(PruneRequest(scheduled=True))).warnings)
                seen.extend(await coordinator.replicator.reasons())

        new.backend.intercept = prune_during_upload
        await two_passes(coordinator)
        assert ([copy.name for copy in await new.list()][:-1], seen) == (names, [])
        await coordinator.prune_after_round(round_, "local")
        assert [copy.name for copy in await local.list()][:-1] == names[2:]
