"""A running coordinator and its destinations: rotated keys, config Secrets, and the catalog."""

import asyncio
import json
from dataclasses import replace

import pytest

from coordinator.app.cluster_settings import complete
from coordinator.config.settings import load
from coordinator.core.errors import TransientError
from coordinator.repository.note_types import Drill
from coordinator.rig.kube import CONFIG_MAPS
from tests.support.catalog import assert_agreement
from tests.support.interleaving import reconcile
from tests.support.services import coordinator_on, coordinator_with, run, save
from tests.support.stores import offsite_store
from tests.support.waiting import async_wait_until

SECRETS = CONFIG_MAPS.replace("configmaps", "secrets")


async def failed_stores(coordinator):
    return {copy.store for copy in (await save(coordinator, nodes=["n1"])).snapshots if copy.error}


@pytest.mark.endurance
async def test_each_destination_follows_its_own_keys_whatever_else_is_broken(rig, tmp_path):
    minio, name = rig.minio, f"far-{rig.bucket}"
    key_file, main_file = tmp_path / "key", tmp_path / "main"
    main_file.write_text(minio.secret_key)
    destinations = [
        {"name": "secret", "url": f"s3://{rig.bucket}/by-secret", "config-secret": name},
        {"name": "file", "url": f"s3://{rig.bucket}/by-file", "endpoint": minio.url}
        | {"access-key": minio.access_key, "secret-key-file": str(key_file)},
    ]
    settings = rig.settings(destinations=destinations, etcd_s3_secret_key_file=str(main_file))
    del settings["etcd-s3-secret-key"]
    data = minio.settings(rig.bucket) | {"etcd-s3-retention": 40}
    secret = {"metadata": {"name": name}, "stringData": {key: str(value) for key, value in data.items()}}

    async with coordinator_with(settings) as coordinator:
        assert await failed_stores(coordinator) == {"secret", "file"}
        main_file.unlink()
        key_file.write_text(minio.secret_key)
        assert await failed_stores(coordinator) == {"secret"}
        key_file.unlink()
        rig.kube.call("POST", SECRETS, secret)
        assert await failed_stores(coordinator) == set()
        assert coordinator.storage.stores["secret"].config.retention.rounds == 40
        rig.kube.call("DELETE", f"{SECRETS}/{name}")
        assert await failed_stores(coordinator) == set()
        (reason,) = (one.text for one in coordinator.supervisor.reasons() if "rotation" in one.text)
        assert "destination file" in reason and name in reason and str(main_file) in reason

    # A command goes by the Secret as it was last seen.
    flags = {key: str(settings[key]) for key in ("state-dir", "kubeconfig")}
    loaded = load(flags | {"destinations": json.dumps(destinations)}, {})
    found = (await complete(loaded, make_state=False)).settings
    assert found.destination_options(found.destinations[0]).secret_key == minio.secret_key


async def test_a_destination_gets_no_record_but_an_event_and_never_stalls_the_reconciler(rig):
    async def down(*_):
        raise TransientError("it is down")

    def warnings():
        return [
            event
            for event in rig.kube.events()
            if failed.name in event["message"] and "offsite" in event["message"]
        ]

    offsite = offsite_store()
    async with coordinator_with(rig.settings(), extra=[offsite]) as coordinator:
        assert await failed_stores(coordinator) == set()
        (stored,) = await offsite.list()
        offsite.backend.intercept = down
        round_ = await save(coordinator, nodes=["n1"])
        (failed,) = (copy for copy in round_.snapshots if copy.error)
        (event,) = await async_wait_until(warnings, "the Event")
        assert (event["reason"], event["type"], round_.catalog) == (
            "ETCDSnapshotFailed",
            "Warning",
            "published",
        )
        assert "it is down" in rig.kubectl("describe", "node", "n1")
        coordinator.catalog.changed(replace(stored, drill=Drill(result="damaged", detail="a bad page")))
        await async_wait_until(lambda: "a bad page" in str(rig.kube.events()), "the drill's Event")

        offsite.backend.intercept = lambda *_: asyncio.Event().wait()
        rig.kubectl("delete", "etcdsnapshotfiles", "--all")
        await asyncio.wait_for(reconcile(coordinator), 60)
        offsite.backend.intercept = None
    assert_agreement(rig, 4)
    assert len(rig.kube.records()) == 4


def test_commands_work_with_a_destination_and_no_s3_store(etcd, minio, tmp_path):
    bucket = minio.create_bucket()
    far = {"name": "far", "url": f"s3://{bucket}/prod", "endpoint": minio.url}
    far |= {"access-key": minio.access_key, "secret-key": minio.secret_key}
    instance = coordinator_on(etcd, tmp_path, destinations=[far], log_level="debug")
    saved = run(instance, "save", "--node", "n1")
    (copy,) = (tmp_path / "snapshots").iterdir()
    content = copy.read_bytes()
    copy.unlink()
    fetched = run(instance, "fetch", f"{far['url']}/{copy.name}", "--to", tmp_path / "fetched")
    assert (tmp_path / "fetched").read_bytes() == content
    assert minio.secret_key not in saved.stdout + saved.stderr + fetched.stdout + fetched.stderr
