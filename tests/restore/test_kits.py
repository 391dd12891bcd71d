"""Choosing a recovery kit, and opening it when stores, notes, archives or keys fail."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pyrage
import pytest

from coordinator.backends.memory import MemoryBackend
from coordinator.config.repositories import RepositoryConfig
from coordinator.core.errors import DamagedError, PermanentError
from coordinator.core.names import token_hash
from coordinator.host.kit import Kit, KitEntry, KitManifest
from coordinator.repository.kits import KitNote, archive_name, put_kit
from coordinator.repository.note_types import KeyProof
from coordinator.repository.repository import Repository
from coordinator.restore.decryption import NoKeyError
from coordinator.restore.kits import all_kits, kits_for, open_first, open_kit
from tests.support.kits import store_kit

KEY = pyrage.x25519.Identity.generate()


def at(hour):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=hour)


async def plant(store, hour, *, node="n1", token="one", cluster="uid", missing=()):
    paths = {"token": "/token"}
    manifest = KitManifest(kind="k3s", node=node, cluster_uid=cluster, paths=paths, missing=list(missing))
    kit = Kit(manifest, {"/token": KitEntry("file", 0o600, content=token.encode())})
    return await store_kit(store, kit, KEY.to_public(), time=at(hour))


async def damage(stored):
    await stored.store.blobs.write(archive_name(stored.label), (await stored.read())[:-1])


def refuse(store, *operations):
    async def intercept(operation, _):
        if operation in operations:
            raise PermanentError("access denied")

    store.backend.intercept = intercept


@pytest.fixture
def stores():
    return {name: Repository(MemoryBackend(), RepositoryConfig(name)) for name in ("first", "second")}


async def test_the_kit_from_before_the_time_comes_first_unless_the_next_is_more_complete(stores):
    store = stores["first"]
    for hour in (1, 2, 4):
        await plant(store, hour)
    await plant(store, 3, cluster="another")
    await plant(store, 5, token="two")
    await plant(store, 1, node="n2", missing=["a KMS key", "a file"])
    await plant(store, 4, node="n2", missing=["a KMS key"])
    await plant(store, 5, node="n2", missing=["a KMS key"])
    kits = await all_kits(stores)

    def hours(hour, *tokens):
        found = kits_for(kits, "uid", at(hour), map(token_hash, tokens))
        return {node: [kit.note.time.hour for kit in ranked] for node, ranked in found.items()}

    assert hours(3) == {"n1": [2, 4, 5, 1], "n2": [4, 1, 5]}
    assert hours(0, "one")["n1"] == [1, 2, 4]
    assert hours(3, "two") == {"n1": [5]}


async def test_a_damaged_kit_gives_way_to_its_copy_and_then_to_an_older_kit(stores):
    older, newer = await plant(stores["first"], 1), await plant(stores["first"], 2)
    copy = await put_kit(stores["second"], newer.note, await newer.read())
    candidates, warnings = kits_for(await all_kits(stores), "uid", at(3))["n1"], []

    await damage(newer)
    assert (await open_first(candidates, [KEY], warnings.append))[0].location == copy.location
    assert "checksum does not match; using its copy in second" in warnings.pop()
    await damage(copy)
    assert (await open_first(candidates, [KEY], warnings.append))[0].label == older.label
    assert [f"using an older kit instead: {older.label}" in warning for warning in warnings] == [True, True]
    await damage(older)
    with pytest.raises(DamagedError, match=newer.label):
        await open_first(candidates, [KEY])


async def test_a_valid_kit_in_the_place_of_another_is_refused(stores):
    real, other = await plant(stores["first"], 1), await plant(stores["first"], 2)
    with pytest.raises(DamagedError):
        await open_kit(real, [KEY], other.note.sha256)
    await real.store.blobs.write(archive_name(real.label), await other.read())
    for stored in (real, replace(real, note=KitNote())):
        with pytest.raises(DamagedError):
            await open_kit(stored, [KEY])


async def test_a_store_that_fails_is_not_taken_for_one_without_kits(stores):
    refuse(stores["first"], "list")
    with pytest.raises(PermanentError, match="access denied"):
        await all_kits(stores)
    stored = await plant(stores["second"], 1)
    assert [kit.label for kit in await all_kits(stores)] == [stored.label]


async def test_only_the_key_that_opens_a_kit_is_proven_and_a_read_only_store_does_no_harm(stores):
    store, wrong = stores["first"], pyrage.x25519.Identity.generate()
    stored = await plant(store, 1)
    for keys, remedy in (([], "--identity-file"), ([wrong], "no key in identity-file")):
        with pytest.raises(NoKeyError, match=remedy) as caught:
            await open_kit(stored, keys)
        assert str(KEY.to_public()) in caught.value.remedy
    refuse(store, "put")
    assert (await open_kit(stored, [KEY])).read_role("token") == b"one"
    assert not await store.notes.all(KeyProof)
    refuse(store)
    await open_kit(stored, [wrong, KEY])
    assert [proof.recipient for proof in (await store.notes.all(KeyProof)).values()] == [str(KEY.to_public())]


async def test_a_kit_without_its_note_opens_but_not_for_another_cluster(stores):
    ours, theirs = await plant(stores["first"], 1), await plant(stores["first"], 2, cluster="another")
    await put_kit(stores["second"], ours.note, await ours.read())
    objects = stores["first"].backend.objects
    for key in [key for key in objects if not key.endswith(".age")]:
        del objects[key]

    kits, warnings = await all_kits(stores), []
    assert [kit.note.cluster_uid for kit in kits] == ["uid", "", "uid"]
    candidates = kits_for(kits, "uid", at(3))["n1"]
    assert (await open_first(candidates, [KEY]))[0].label == theirs.label
    assert (await open_first(candidates, [KEY], warnings.append, cluster_uid="uid"))[0].label == ours.label
    assert "is of another cluster or token" in warnings[0]
