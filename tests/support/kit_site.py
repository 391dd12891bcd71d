"""A k3s host with a real etcd of one member and stores in memory, for tests of how kits are kept."""

import hashlib
from dataclasses import replace
from datetime import timedelta

import pyrage

from coordinator.backends.memory import MemoryBackend
from coordinator.config.repositories import RepositoryConfig
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import now
from coordinator.host.kit import unpack
from coordinator.repository.kits import KitNote, archive_name, list_kits, put_kit
from coordinator.repository.repository import Repository
from tests.support import kits
from tests.support.machines import give_uid
from tests.support.services import coordinator_with, hyphenated, save, serving, unscheduled

_START = now().replace(microsecond=0)
HOME = "/var/lib/rancher/k3s/server"
TIMEOUTS = Timeouts(kit_refresh=0.1, first_retry=0.02, kit_after_save=60, kit_listing=60, discovery=1)


class KitSite:
    """`root` is the host's root directory, which the fixture `root` has made the one to look in."""

    def __init__(self, root, etcd):
        self.root, self.etcd, self.key = root, etcd, pyrage.x25519.Identity.generate()
        kits.server_host(root)
        give_uid(etcd, kits.CLUSTER_UID)
        self.stores = {}
        self.settings = unscheduled(etcd, root / "disk") | {
            "cluster-config": "off",
            "recovery-kit-to": self.key.to_public(),
        }

    def add_store(self, name, **config):
        self.stores[name] = Repository(MemoryBackend(), RepositoryConfig(name, **config))
        return self.stores[name]

    def open(self, *, serve=False, timeouts=(), **settings):
        opening = serving if serve else coordinator_with
        options = {"extra": list(self.stores.values()), "timeouts": replace(TIMEOUTS, **dict(timeouts))}
        return opening(self.settings | hyphenated(settings), **options)

    async def save(self, **settings):
        """Do what a one-shot `save` does. Return the round, and the kit's failures by store."""
        async with self.open(**settings) as coordinator:
            round_ = await save(coordinator)
        self.local = coordinator.storage.local
        return round_, coordinator.kits.failures()

    def rotate_token(self, token):
        kits.put(self.root, f"{HOME}/token", token)

    async def opened(self, stored):
        return unpack(pyrage.decrypt(await stored.read(), [self.key]))


async def labels(store):
    return [kit.label for kit in await list_kits(store)]


def archive_key(store, label):
    return store.backend.metadata_key(archive_name(label))


def change_object(store, key, **changes):
    """Change an object in a store in memory behind the coordinator's back."""
    store.backend.objects[key] = replace(store.backend.objects[key], etag=str(changes), **changes)


async def plant_kit(store, node, days_ago, **facts):
    """Store a fake earlier kit, which has the same label in every store. Return that."""
    time = _START - timedelta(days=days_ago)
    known = {"cluster_uid": kits.CLUSTER_UID, "cluster_kind": "k3s", "members": [node]} | facts
    content = hashlib.sha256(f"{node}{days_ago}{facts}".encode()).digest()
    return (await put_kit(store, KitNote(node=node, time=time, **known), content)).label
