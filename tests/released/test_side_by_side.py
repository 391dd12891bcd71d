"""A cluster in the middle of an upgrade: the release on n1 and the present code on n2, on one bucket."""

import asyncio
import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from coordinator.repository.kits import KitNote, list_kits, put_kit
from coordinator.repository.storage import open_storage
from tests.released.sites import JOURNAL, TIMEOUT, body, names_in, wait_for_journal
from tests.released.versions import PRESENT
from tests.support.services import ask, loaded, run
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.released, pytest.mark.timeout(900)]


def plant_kit(site):
    """Store an old recovery kit on the release's disk and in S3. Return a function that reads both back."""
    settings = loaded(site.rig.settings("n1"))

    async def in_each_store(act):
        async with open_storage(settings, make_state=False) as storage:
            return [await act(store) for store in storage.stores.values()]

    async def read(store):
        return [(kit.has_note, await kit.read()) for kit in await list_kits(store)]

    note = KitNote(node="n1", time=datetime(2020, 1, 1, tzinfo=UTC))
    asyncio.run(in_each_store(lambda store: put_kit(store, note, b"encrypted")))
    return lambda: asyncio.run(in_each_store(read))


@pytest.fixture(scope="module")
def cluster(old, make_site):
    site = make_site()
    port, nodes = site.rig.subnet.port(), {}
    for node, version in (("n1", old), ("n2", PRESENT)):
        nodes[node] = site.instance(
            version,
            node,
            scope="node",
            api_listen=f"{site.rig.etcd[node].host}:{port}",
            api_token="the-token-of-both-nodes",
            etcd_snapshot_retention=1,
            etcd_snapshot_compress=True,
            encrypt_to=site.recipient,
            **JOURNAL,
        )
    kits = plant_kit(site)
    # Alone at first, the present code starts the journal and takes its base.
    wait_for_journal(nodes["n2"].start())
    first_point = site.write()
    wait_for_journal(nodes["n2"], first_point[0])
    nodes["n1"].start()
    yield SimpleNamespace(site=site, nodes=nodes, first_point=first_point, kits=kits)
    for instance in nodes.values():
        print(instance.log)


@pytest.fixture(params=[("n1", "n2"), ("n2", "n1")], ids=["the release asks", "the present code asks"])
def pair(request, cluster):
    own, other = request.param
    return SimpleNamespace(asking=cluster.nodes[own], peer=cluster.nodes[other], own=own, other=other)


def save(instance, prefix):
    round_ = body(instance.post(body={"name": prefix}), 201)
    assert (round_["status"], round_["catalog"], len(round_["snapshots"])) == ("ok", "published", 4), round_
    return round_


def stored(site, prefix):
    on_disks = (path.name for path in site.directory.glob("n?/snapshots/*"))
    return {name for name in (*on_disks, *site.in_s3()) if name.startswith(f"{prefix}-")}


def test_each_saves_both_members_and_restores_the_copy_of_the_other(cluster, pair):
    _, keys = cluster.site.write()
    round_ = save(pair.asking, f"both-{pair.own}")
    in_s3 = {copy["location"] for copy in round_["snapshots"] if copy["store"] == "s3"}
    for instance in (pair.asking, pair.peer):
        items = body(instance.get("/v1/snapshots"))["items"]
        ours = [item for item in items if item["spec"]["metadata"].get("coordinator.round") == round_["id"]]
        assert {item["spec"]["location"] for item in ours} > in_s3
        shown = {found["id"]: found["copies"] for found in body(instance.get("/v1/status"))["rounds"]}
        assert [copy["state"] for copy in shown[round_["id"]]] == ["good"] * 3
    recorded = {record["spec"]["location"] for record in cluster.site.rig.kube.records()}
    assert recorded >= {copy["location"] for copy in round_["snapshots"]}

    theirs = names_in(round_, pair.other)["s3"]
    assert cluster.site.restored(pair.asking, theirs) == keys
    ask(pair.asking, "verify", theirs, "--depth=pages")
    items = body(pair.peer.get("/v1/snapshots"))["items"]
    [notes] = [item["metadata"]["annotations"] for item in items if item["spec"]["snapshotName"] == theirs]
    assert notes["coordinator.etcd/drill-result"] == "good"


def test_hold_prune_release_and_delete_reach_the_peer(cluster, pair):
    site, prefix = cluster.site, f"aging-{pair.own}"
    first, second, third = (save(instance, prefix) for instance in (pair.asking, pair.asking, pair.peer))
    newest = {copy["name"] for copy in third["snapshots"]}
    # The peer has no file of the second, so only the note in S3 tells it of that hold.
    held = names_in(first, pair.other), names_in(second, pair.own)
    paths = [f"/v1/snapshots/{names['local']}" for names in held]

    for path in paths:
        copies = body(pair.asking.request("PUT", f"{path}/hold", {"duration": "30d"}))["copies"]
        assert {(copy["store"], copy["action"]) for copy in copies} == {("local", "held"), ("s3", "held")}
    for instance in (pair.asking, pair.peer):
        for path in paths:
            assert body(instance.request("DELETE", path), 409)["refused"]
        body(instance.post("/v1/prune", {"name": prefix}))
        assert stored(site, prefix) == newest | {name for names in held for name in names.values()}

    for path in paths:
        body(pair.asking.request("DELETE", f"{path}/hold"))
        body(pair.asking.request("DELETE", path))
    assert stored(site, prefix) == newest


def test_the_release_neither_removes_a_recovery_kit_nor_takes_it_for_a_snapshot(cluster):
    old = cluster.nodes["n1"]
    for request in ({}, {"scheduled": True}):
        body(old.post("/v1/prune", request))
    assert cluster.kits() == [[(True, b"encrypted")]] * 2
    assert "coordinator.kit" not in old.get("/v1/snapshots").text + json.dumps(
        cluster.site.rig.kube.records()
    )


def test_the_commands_of_each_work_through_the_service_of_the_other(cluster, pair):
    client = cluster.site.instance(
        pair.asking.version, "laptop", api_url=pair.peer.url, api_token=pair.peer.token
    )
    name = names_in(ask(client, "save", "--name", f"remote-{pair.own}"))["s3"]
    assert name in {item["spec"]["snapshotName"] for item in ask(client, "ls")["items"]}
    ask(client, "delete", name)
    assert name not in cluster.site.in_s3()


def test_the_journal_passes_from_one_to_the_other_and_both_restore_from_it(cluster):
    site, (old, new) = cluster.site, cluster.nodes.values()

    def states():
        return sorted(body(instance.get("/v1/journal"))["state"] for instance in (old, new))

    wait_until(lambda: states() == ["standby", "writing"], "the two to agree on one writer", TIMEOUT)
    new.stop()
    try:
        point = site.write()
        assert len(wait_for_journal(old, point[0])) == 1
    finally:
        new.start()
    for instance in (old, new):
        for revision, keys in (cluster.first_point, point):
            assert site.restored(instance, "--at-revision", revision) == keys


def test_the_release_works_with_a_service_that_has_a_destination(cluster):
    """It cannot parse a destination's name, whether it asks as a command or as a peer."""
    site, (old, new) = cluster.site, cluster.nodes.values()
    (far := site.new_path()).mkdir()
    new.stop()
    new.settings["destinations"] = json.dumps([{"name": "far", "url": f"file://{far}"}])
    new.start()
    laptop = site.instance(old.version, "laptop", api_url=new.url, api_token=new.token)

    save(old, "by-peer")
    name = names_in(ask(laptop, "save", "--name", "by-command"), "n2")["local"]
    assert {path.name.partition("-n2-")[0] for path in far.glob("by-*")} == {"by-peer", "by-command"}
    assert name in run(laptop, "ls").stdout
    assert "copies removed in destination far: 1" in ask(laptop, "delete", name)["warnings"]
    assert not list(far.glob("by-command*"))

    present = site.instance(PRESENT, "laptop", api_url=new.url, api_token=new.token)
    assert "far" in names_in(ask(present, "save"), "n2")
    far.rename(site.new_path())
    for round_ in (ask(laptop, "save", code=3), old.post().json()):
        assert round_["status"] == "partial"
        assert any("destination far" in (copy["error"] or "") for copy in round_["snapshots"])


def test_a_gate_is_refused_by_the_release_and_works_with_it_as_a_peer(cluster):
    site, (old, new) = cluster.site, cluster.nodes.values()
    new.stop()
    new.settings.pop("destinations", None)
    new.start()
    laptop = site.instance(PRESENT, "laptop", api_url=old.url, api_token=old.token)
    refused = run(laptop, "save", "--name", "refused", "--verify", "--hold", "7d", code=2)
    assert "too old for --verify and --hold" in refused.stderr and not stored(site, "refused")

    round_ = body(new.post(body={"name": "gate", "verify": True, "hold": "7d"}), 201)
    assert (round_["gate"]["status"], len(round_["snapshots"])) == ("passed", 4)
    assert all(copy["held_until"] for copy in round_["snapshots"])
    name = names_in(round_, "n1")["local"]
    assert old.request("DELETE", f"/v1/snapshots/{name}?store=local").status == 409
