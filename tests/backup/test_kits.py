"""Writing this host's recovery kit, and keeping every store supplied with the kits that it needs."""

import asyncio
import shutil
from datetime import timedelta
from unittest import mock

import pyrage
import pytest

from coordinator.backends.backend import PutOptions
from coordinator.backends.errors import DeniedError
from coordinator.core.errors import PermanentError
from coordinator.core.names import token_hash
from coordinator.core.times import now
from coordinator.repository.kits import KitDamage, KitNote, list_kits, put_kit
from coordinator.repository.note_types import note_name
from tests.support import kits
from tests.support.hosts import TOKEN
from tests.support.k3s_double import K3s
from tests.support.kit_site import HOME, TIMEOUTS, archive_key, change_object, labels, plant_kit
from tests.support.machines import KUBE_SYSTEM, give_uid
from tests.support.metrics import metric
from tests.support.services import NODE, coordinator_with, loaded, save
from tests.support.stores import offsite_store
from tests.support.waiting import async_wait_until


def kit_writes(store):
    """Return a list that gets the key of each later write of a kit to a store in memory."""
    keys = []

    async def note(operation, key):
        if operation == "put" and "coordinator.kit" in key:
            keys.append(key)

    store.backend.intercept = note
    return keys


async def refresh(coordinator):
    await coordinator.kits.refresh()
    for replica in coordinator.kits.replicas:
        await coordinator.kits.sync(replica)


async def test_a_save_stores_the_kit_where_k3s_ignores_it_and_unknown_versions_change_nothing(rig, root):
    kits.server_host(root)
    key = pyrage.x25519.Identity.generate()
    settings = rig.instance("n1").settings | {"recovery-kit-to": key.to_public()}

    async def saved(**changes):
        async with coordinator_with(settings | changes, timeouts=TIMEOUTS) as coordinator:
            assert (await save(coordinator, nodes=["n1"])).status == "ok"
            await coordinator.kits.finish()
            assert coordinator.kits.failures() == {}
            found = [kit for store in coordinator.storage.stores.values() for kit in await list_kits(store)]
            return found, await found[-1].read()

    (local, remote), encrypted = await saved()
    assert local.note == remote.note
    assert (local.note.members, local.note.token_hash) == (["n1", "n2", "n3"], token_hash(TOKEN))
    assert local.note.kubernetes_version and local.note.etcd_version and local.note.cluster_uid
    assert TOKEN.encode() in pyrage.decrypt(encrypted, [key])
    stored = [rig.minio.read(rig.bucket, name) for name in rig.minio.keys(rig.bucket)]
    stored += [path.read_bytes() for path in rig.snapshot_dir("n1").parent.rglob("*") if path.is_file()]
    for secret in (TOKEN.rpartition(":")[2], kits.AT_REST_KEY, "EC PRIVATE KEY"):
        assert not any(secret.encode() in content for content in stored)
    k3s = K3s(rig)
    k3s.reconcile("n1")
    assert k3s.writes == []

    # The disk is lost with the state directory, and no API server tells the versions.
    shutil.rmtree(rig.snapshot_dir("n1").parent)
    again, _ = await saved(catalog="off", **{"state-dir": root / "new-state"})
    assert [kit.label for kit in again] == [local.label] * 2


async def test_only_a_change_makes_a_new_kit_and_a_broken_host_makes_none(kit_site):
    site, far = kit_site, kit_site.add_store("far")
    await site.save()
    [first], writes = await labels(far), kit_writes(far)
    await site.save()
    assert writes == []

    async def refused(cause):
        round_, failures = await site.save()
        assert round_.status == "ok" and writes == []
        assert failures.keys() == {"local", "far"} and cause in failures["far"]

    authority = site.root / HOME.lstrip("/") / "tls/server-ca.key"
    authority.rename(aside := site.root / "aside")
    await refused("server-ca.key")
    aside.rename(authority)
    site.etcd.etcdctl("del", KUBE_SYSTEM)
    kits.put(site.root, "/etc/rancher/k3s/registries.yaml", {"mirrors": {}})
    await refused("no kube-system namespace")
    give_uid(site.etcd, kits.CLUSTER_UID)
    with mock.patch("coordinator.app.kit_wiring.is_under_way", lambda: True):
        await refused("a recovery of this host is unfinished")

    # A rotated token is stored even by a host that has lost a file, since new snapshots need it.
    authority.rename(aside)
    site.rotate_token("rotated")
    assert (await site.save())[1] == {}
    aside.rename(authority)
    second_key = pyrage.x25519.Identity.generate()
    await site.save()
    await site.save(recovery_kit_to=f"{second_key.to_public()},{site.key.to_public()}")
    found = await list_kits(far)
    assert [kit.label for kit in found] == await labels(site.local) and found[0].label == first
    assert [(len(kit.note.missing), len(kit.note.recipients)) for kit in found] == [
        (0, 1),
        (1, 1),
        (0, 1),
        (0, 2),
    ]
    assert (await site.opened(found[1])).read_role("token") == b"rotated"
    assert pyrage.decrypt(await found[-1].read(), [second_key])

    # While etcd is down the kit stands, but changed files may be those of another cluster.
    site.etcd.stop()
    async with site.open(recovery_kit_to=",".join(found[-1].note.recipients)) as coordinator:
        await refresh(coordinator)
        site.rotate_token("of a new cluster")
        with pytest.raises(PermanentError, match="which cluster the host belongs to"):
            await refresh(coordinator)
    assert await list_kits(far) == found


async def test_the_service_follows_the_host_and_a_hung_or_refusing_store_holds_up_nothing(kit_site):
    site = kit_site
    far, hung, denying = (site.add_store(name, required=False) for name in ("far", "hung", "denying"))
    answers = asyncio.Event()

    async def hang(_, key):
        if "coordinator.kit" in key:
            await answers.wait()

    async def deny(operation, key):
        if operation == "put" and "coordinator.kit" in key:
            raise DeniedError("access denied")

    async def has_token(store, token):
        return token_hash(token) in [kit.note.token_hash for kit in await list_kits(store)]

    hung.backend.intercept, denying.backend.intercept = hang, deny
    async with site.open(serve=True, timeouts={"kit_listing": 0.2}, **NODE) as coordinator:
        await async_wait_until(lambda: has_token(far, TOKEN))
        assert (await save(coordinator)).status == "ok"
        site.rotate_token("rotated")
        await async_wait_until(lambda: has_token(far, "rotated"))
        await async_wait_until(lambda: metric(coordinator, "background_errors_total", name="kit-denying"))
        assert coordinator.kits.failures() == {"denying": "access denied"} and coordinator.kits.is_starting()

        answers.set()
        denying.backend.intercept = None
        coordinator.kits.on_round()
        for store in (hung, denying):
            await async_wait_until(lambda store=store: has_token(store, "rotated"))
            await async_wait_until(lambda store=store: has_token(store, TOKEN))
        assert coordinator.kits.failures() == {} and not coordinator.kits.is_starting()


async def test_a_single_save_does_not_wait_long_for_a_hung_kit_and_keys_that_only_write_store_it(kit_site):
    hung, blind = kit_site.add_store("hung"), kit_site.add_store("blind")

    async def hang(_, key):
        if "coordinator.kit" in key:
            await asyncio.Event().wait()

    async def only_write(operation, key):
        if operation != "put" and "coordinator.kit" in key:
            raise DeniedError("access denied")

    hung.backend.intercept, blind.backend.intercept = hang, only_write
    async with kit_site.open(timeouts={"kit_listing": 0.2, "kit_after_save": 0.1}) as coordinator:
        assert (await save(coordinator)).status == "ok"
        await async_wait_until(lambda: sum("coordinator.kit" in key for key in blind.backend.objects) == 2)


async def test_a_kit_that_is_lost_damaged_or_about_to_expire_is_written_again(kit_site):
    site, far = kit_site, kit_site.add_store("far", append_only=True)
    await site.save()
    [kit] = await list_kits(far)
    archive, note = archive_key(far, kit.label), far.backend.metadata_key(note_name(KitNote, kit.label))
    intact = await kit.read()

    async def mark_damaged():
        await far.notes.put(kit.label, KitDamage())

    for harm in (
        lambda: far.backend.objects.pop(archive),
        lambda: far.backend.objects.pop(note),
        lambda: change_object(far, archive, content=intact[:100]),
        lambda: change_object(far, archive, content=intact[::-1]),
        lambda: change_object(far, archive, modified=now() - timedelta(hours=13)),
        mark_damaged,
    ):
        began = now()
        if asyncio.iscoroutine(harming := harm()):
            await harming
        async with site.open() as coordinator:
            await refresh(coordinator)
        assert await list_kits(far) == [kit] and await kit.read() == intact
        assert all(far.backend.objects[key].modified >= began for key in (archive, note))

    # With no intact archive left, the same content is encrypted again, and takes the old kit's place in time.
    change_object(far, archive, content=b"")
    shutil.rmtree(site.local.backend.metadata)
    await site.save()
    old, new = await list_kits(far)
    assert old.damage and not new.damage and new.note.time - old.note.time == timedelta(seconds=1)
    assert (await site.opened(new)).manifest.node == "n1"


async def test_a_new_destination_gets_the_kits_that_copies_need_and_none_of_another_cluster(kit_site):
    site, old, new = kit_site, kit_site.add_store("old", append_only=True), kit_site.add_store("new")
    both = {"members": ["n1", "gone"]}
    unneeded = await plant_kit(old, "gone", 40, **both)
    needed = [await plant_kit(old, node, 30, **both) for node in ("gone", "n1")]
    needed += [await plant_kit(old, "gone", days, **both) for days in (10, 5)]
    foreign = await plant_kit(old, "n1", 20, cluster_uid="another")
    name = f"etcd-snapshot-gone-{int((now() - timedelta(days=25)).timestamp())}"
    await old.backend.put(name, b"made by k3s", PutOptions())
    for label in (unneeded, foreign, *needed):
        change_object(old, archive_key(old, label), modified=now() - timedelta(days=20))
    writes = kit_writes(old)

    await site.save()
    *copied, present = await labels(new)
    assert copied == needed
    renewed = {label for label in await labels(old) if any(label in key for key in writes)}
    assert renewed == {*needed, present}


async def test_a_kit_is_listed_without_its_note_and_a_wrong_size_is_damage():
    store = offsite_store()
    label = await plant_kit(store, "a-node-1", 3)
    [intact] = await list_kits(store)
    change_object(store, archive_key(store, label), content=b"short")
    assert "5 bytes" in (await list_kits(store))[0].damage
    change_object(store, store.backend.metadata_key(note_name(KitNote, label)), content=b"{")
    [kit] = await list_kits(store)
    assert (kit.label, kit.note.node, kit.note.time) == (label, "a-node-1", intact.note.time)
    assert intact.has_note and not kit.has_note and not kit.matches(await kit.read())


async def test_the_kit_follows_a_reload_of_the_settings_to_another_folder(kit_site, moto):
    bucket = moto.create_bucket()

    def has_kit(folder):
        return len(moto.keys(bucket, f"{folder}/.metadata/coordinator.kit")) == 2

    async with kit_site.open(serve=True, **moto.settings(bucket, "first")) as coordinator:
        await async_wait_until(lambda: has_kit("first"))
        await coordinator.storage.configure(loaded(kit_site.settings | moto.settings(bucket, "second")))
        await async_wait_until(lambda: has_kit("second"))


async def test_the_hosts_kit_becomes_its_newest_again_after_an_undo_or_another_writer(kit_site):
    site, far = kit_site, kit_site.add_store("far")
    await site.save()
    [first] = await list_kits(far)

    async def plant_next(**facts):
        time = (await list_kits(far))[-1].note.time + timedelta(seconds=1)
        await put_kit(far, first.note.model_copy(update={"time": time, **facts}), b"other files")

    async def newest_is_ours():
        return (await list_kits(far))[-1].note.content_digest == first.note.content_digest

    await plant_next(content_digest="of a rollback that was undone", etcd_cluster_id="restored")
    async with site.open() as coordinator:
        await refresh(coordinator)
        assert await newest_is_ours()
        await plant_next(content_digest="of a command with other settings")
        for _ in range(2):  # The first one lists it.
            await refresh(coordinator)
        assert await newest_is_ours()

        # A clone would answer each new kit with one of its own.
        await plant_next(content_digest="of a clone", etcd_cluster_id="clone")
        writes = kit_writes(far)
        for _ in range(2):
            await refresh(coordinator)
        assert writes == []


async def test_a_store_that_has_the_kit_is_not_said_to_lack_it_when_a_renewal_or_listing_fails(kit_site):
    site, far = kit_site, kit_site.add_store("far")
    await site.save()
    archive = archive_key(far, *await labels(far))
    change_object(far, archive, modified=now() - timedelta(hours=13))

    async def fail(operation, _):
        if operation in failing:
            raise PermanentError("out of order")

    async def failures():
        with pytest.raises(PermanentError, match="out of order"):
            await refresh(coordinator)
        return coordinator.kits.failures()

    async with site.open() as coordinator:
        far.backend.intercept, failing = fail, ["put"]
        assert await failures() == {}
        failing = ["list"]
        assert await failures() == {}
        failing = ["put"]
        del far.backend.objects[archive]
        assert await failures() == {"far": "out of order"}
