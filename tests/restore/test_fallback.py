"""A restore needs only one of several stores, whatever has happened to the others."""

import asyncio
import json
import shutil

import pytest

from coordinator.backends.memory import MemoryBackend
from coordinator.config.repositories import RepositoryConfig
from coordinator.repository import asking
from coordinator.repository.repository import Repository
from tests.support import cloud_sites
from tests.support.checks import READ_POLICY, keys_under_policy
from tests.support.fault_proxy import reads_snapshot
from tests.support.machines import age_key
from tests.support.restores import Site, as_destination, flipped, samples
from tests.support.services import run


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(asking, "PROBE_INTERVAL", 0.05)
    monkeypatch.setattr(asking, "PROBE_TIMEOUT", 0.3)


@pytest.fixture
def second(minio, tmp_path):
    (tmp_path / "second").mkdir()
    return Site(minio, tmp_path / "second")


def source(site, command, *args):
    target = site.out / str(len(list(site.out.iterdir())))
    done = site.result(command, *args, "--to", target)
    return done["source"], done["log"]


def test_each_fault_of_one_store_leads_to_the_next(site, second, s3_proxy):
    older, name = second.plant(0), site.plant(1, samples()[1])
    second.plant(1, samples()[1])
    read_only = keys_under_policy(site.minio, second.bucket, "f", file=READ_POLICY)
    second.settings |= read_only
    absent = {"name": "nfs", "url": f"file://{site.directory}/not-mounted"}
    site.configure(etcd_s3_endpoint=s3_proxy.url, destinations=[absent, as_destination("offsite", second)])
    assert source(site, "fetch", "latest")[0] == site.url(name)
    assert source(site, "fetch", name, "--store", "offsite")[0] == second.url(name)
    unknown = site.run("fetch", name, "--store", "other", "--to", site.out / "x", code=2).stderr
    assert "local, s3, nfs, offsite" in unknown

    s3_proxy.answer(403, "AccessDenied")
    used, log = source(site, "restore", "latest")
    assert used == second.url(name) and "may hold a newer snapshot" in log and "a hold could not" in log
    assert source(site, "fetch", name)[0] == source(site, "fetch", second.url(name))[0] == second.url(name)
    assert second.url(older) in site.run("ls", code=3).stdout
    assert second.url(name) in site.run("verify", "latest", "--depth", "pages").stdout
    site.run("objects", name)

    s3_proxy.clear()
    s3_proxy.answer(403, "InvalidObjectState", reads_snapshot)
    assert source(site, "fetch", "latest")[0] == second.url(name)
    newest = site.plant(2)  # It may be intact, so an older one is named and not taken.
    refused = site.run("fetch", "latest", "--to", site.out / "x", code=1).stderr
    assert newest in refused and second.url(name) in refused

    s3_proxy.clear()
    site.write(name, flipped(samples()[1]))
    site.write(f".metadata/{name}", b"not JSON")
    assert source(site, "fetch", name)[0] == second.url(name)


def test_two_buckets_that_disagree_about_a_name_get_a_warning(site, second):
    name = site.plant(0, etcd_cluster_id="a")
    second.plant(0, samples()[1], etcd_cluster_id="b")
    site.configure(destinations=[as_destination("offsite", second)])
    used, log = source(site, "fetch", name)
    assert used == site.url(name) and f"{second.url(name)} has the same name" in log


@pytest.mark.endurance
def test_a_hung_store_is_given_up(site, second, s3_proxy, impatient, monkeypatch):
    """Without the probe, each of these commands would take three timeouts of 30 s."""

    async def answers(store, probe=asking._answers):  # On a busy machine, the good store may be slow too.
        return store.name != "s3" or await probe(store)

    monkeypatch.setattr(asking, "_answers", answers)
    name = site.plant(0)
    second.plant(0)
    site.configure(etcd_s3_endpoint=s3_proxy.url, destinations=[as_destination("offsite", second)])
    s3_proxy.hold()
    for snapshot in ("latest", name):
        used, log = source(site, "restore", snapshot)
        assert used == second.url(name) and "does not answer" in log
    assert "s3://" in site.run("ls", code=3).stdout

    s3_proxy.clear()  # Now it stops answering once the download has begun.
    s3_proxy.requests.clear()
    s3_proxy.hold(lambda request: reads_snapshot(request) or any(map(reads_snapshot, s3_proxy.requests)))
    used, log = source(site, "fetch", name)
    assert used == second.url(name) and "does not answer" in log


async def test_a_slow_store_and_the_only_one_with_copies_are_waited_for(impatient):
    full, slow, empty = (Repository(MemoryBackend(), RepositoryConfig(name)) for name in "abc")
    probed, answered = [], asyncio.Event()

    async def ask(store):
        if store is slow:
            await answered.wait()
        return store is not empty

    async def count(*_):
        probed.append(1)
        if len(probed) == 3:
            answered.set()

    slow.backend.intercept = count
    assert (await asking.ask_each([slow, full], ask)).results == {"b": True, "a": True}

    answered.clear()
    slow.backend.intercept = lambda *_: asyncio.Event().wait()
    asyncio.get_running_loop().call_later(0.5, answered.set)
    assert (await asking.ask_each([slow, empty], ask)).results == {"b": True, "c": False}


def test_each_stores_own_key_is_enough(site, second, make_etcd, tmp_path):
    (share := tmp_path / "share").mkdir()
    keys = {name: age_key(tmp_path / f"{name}.key") for name in ("s3", "offsite", "nfs")}
    destinations = [
        as_destination("offsite", second, **{"encrypt-to": [keys["offsite"][1]]}),
        {"name": "nfs", "url": f"file://{share}", "encrypt-to": [keys["nfs"][1]]},
    ]
    site.configure(encrypt_to=keys["s3"][1], destinations=destinations)
    node = site.node(make_etcd(size=1, tls=False), catalog="off")
    run(node, "save")
    shutil.rmtree(node.settings["etcd-snapshot-dir"])
    locations = [item["spec"]["location"] for item in site.result("ls")["items"]]
    starts = {"s3": site.url(""), "offsite": second.url(""), "nfs": f"file://{share}/"}

    for store, (key, _) in keys.items():
        [location] = [one for one in locations if one.startswith(starts[store])]
        for snapshot in ("latest", location.rpartition("/")[2].removesuffix(".age"), location):
            assert source(site, "fetch", snapshot, "--identity-file", key)[0] == location
    copies = json.loads(site.run("verify", "latest", "--identity-file", key, "-o", "json").stdout)["copies"]
    assert [copy["depth"] for copy in copies] == ["checksum", "checksum", "boot"]
    insisting = site.run("verify", "latest", "--identity-file", key, "--depth", "pages", code=2)
    assert "identity-file does not open" in insisting.stderr

    site.configure(destinations=None)  # The sidecar inside the directory is found without any setting.
    stored = share / location.rpartition("/")[2]
    stored.write_bytes(stored.read_bytes()[:-1])
    assert (
        "its sidecar"
        in site.run("fetch", location, "--identity-file", key, "--to", tmp_path / "x", code=1).stderr
    )
    assert (
        "not in the folder"
        in site.run("fetch", f"az://c/f/{stored.name}", "--to", tmp_path / "x", code=2).stderr
    )


@pytest.mark.parametrize("provider", cloud_sites.PARAMS)
def test_a_cloud_location_is_read_with_its_destinations_credentials(site, provider, request):
    server = request.getfixturevalue(provider)
    bucket, name = server.create_bucket(), site.plant(0)
    for key in (f".metadata/{name}", name):
        server.write(bucket, f"prod/{key}", site.read(key))
    site.configure(destinations=[server.destination(bucket)])
    [location] = {item["spec"]["location"] for item in site.result("ls")["items"]} - {site.url(name)}
    assert source(site, "fetch", location)[0] == location
    site.remove(name)
    assert source(site, "fetch", "latest")[0] == location
