"""The recovery kit of a k3s server on SQLite."""

import json
import shutil
import subprocess
import sys
from datetime import timedelta

import pytest

from coordinator.config.settings import load
from coordinator.host.kit_files import collect_kit
from coordinator.repository import kit_needs
from coordinator.retention.models import PruneRequest
from coordinator.rig.instance import write_config
from tests.support import kits
from tests.support.hosts import install, write
from tests.support.k3s_sqlite import end_abruptly
from tests.support.kit_site import labels
from tests.support.machines import age_key
from tests.support.restores import invoke
from tests.support.sqlite import KineTable

HOME = "var/lib/rancher/k3s/server"
UNLOCKED = """
import contextlib, fcntl, sys
for path in sys.argv[1:]:
    with contextlib.suppress(OSError):
        fcntl.lockf(open(path, "r+b"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        print(path)
"""


def host_on_sqlite(root, *flags):
    kits.server_host(root)
    shutil.rmtree(root / HOME / "db/etcd", ignore_errors=True)
    install(root, "--node-ip", "10.0.0.1", *flags)


@pytest.mark.parametrize("place", [f"{HOME}/db/state.db", f"{HOME}/cred/kine", "etc/rancher/k3s/kine.sqlite"])
def test_the_kit_neither_holds_nor_opens_the_database_under_any_name(root, place):
    database, extras = root / place, root / "etc/rancher/k3s"
    host_on_sqlite(root, *[f"--datastore-endpoint=sqlite://{database}"] * (database.name != "state.db"))
    end_abruptly(KineTable(extras / "from-before"))
    (extras / "from-before-shm").unlink()
    table = KineTable(database)
    (extras / "link").symlink_to(f"{database}-shm")
    (extras / "hard-link").hardlink_to(database)
    write(extras / "copies-sqlite/s-n1-1700000000.sqlite.age", "a local copy")
    unit = f"[Service]\nExecStart=/bin/coordinator serve --sqlite-file {database}\n"
    write(root / "etc/systemd/system/etcd-snapshot-coordinator.service", unit)

    settings = load({"etcd-snapshot-dir": str(extras / "copies")}, {}).settings
    assert settings.sqlite_file == database
    kit = collect_kit(settings)

    line = [sys.executable, "-c", UNLOCKED, database, f"{database}-shm"]
    assert subprocess.run(line, capture_output=True, check=True).stdout == b""
    table.close()
    assert not kit.manifest.missing and kit.read_role("token")
    names = (database.name, "link", "from-before", "copies")
    assert [path for path in kit.entries if any(name in path.rpartition("/")[2] for name in names)] == []


def test_the_stored_kit_counts_for_a_rebuild(root):
    host_on_sqlite(root)
    end_abruptly(KineTable(root / HOME / "db/state.db", kits.CLUSTER_UID))
    (root / HOME / "cred/admin.kubeconfig").unlink()
    (root / "etc/rancher/k3s/k3s.yaml").unlink(missing_ok=True)
    (root / "far").mkdir()
    identity, recipient = age_key(root / "age.key")
    settings = {"destinations": [{"name": "far", "url": f"file://{root}/far"}], "identity-file": identity}
    config = write_config(root / "own.yaml", settings)

    def answer_after_save(*flags):
        invoke("save", "-c", config, *flags)
        invoke("verify", "latest", "--store=far", "--depth=pages", "-c", config, *flags)
        status = invoke("status", "-o", "json", "-c", config, *flags, code=3)
        return json.loads(status.stdout)["rebuild"]["answer"]

    assert answer_after_save() == "no"
    assert answer_after_save("--recovery-kit-to", recipient) == "yes"


async def test_after_a_move_to_etcd_a_kit_stays_as_long_as_the_copies_of_sqlite(kit_site, monkeypatch):
    monkeypatch.setattr(kit_needs, "GRACE", timedelta(days=-1))
    site, on_etcd, database = kit_site, kit_site.settings, kit_site.root / "state.db"
    far = site.add_store("far")
    KineTable(database, kits.CLUSTER_UID).close()
    site.settings = {key: value for key, value in on_etcd.items() if key != "etcd-endpoints"}
    await site.save(sqlite_file=database)
    [old], site.settings = await labels(far), on_etcd
    await site.save()
    site.rotate_token("after-the-move")
    await site.save()

    async with site.open() as coordinator:
        await coordinator.retention.prune(PruneRequest())
        assert old in await labels(far)
        for store in (far, coordinator.storage.local):
            [copy] = [copy for copy in await store.list() if copy.datastore == "sqlite"]
            await store.delete(copy.name)
        await coordinator.retention.prune(PruneRequest())
        assert old not in await labels(far)
