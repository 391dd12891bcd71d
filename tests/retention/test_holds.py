"""If `hold` answers "held", the copy exists afterwards, and a restore holds what it reads."""

import fcntl
import json
import os
import shutil

import pytest

from coordinator.rig import process
from coordinator.rig.instance import COORDINATOR
from tests.support import wait_until
from tests.support.machines import actions, of_copy, save
from tests.support.restores import flipped


@pytest.fixture
def server(bucket):
    return bucket.machine("server", etcd_snapshot_retention=1).start()


@pytest.fixture
def laptop(bucket):
    return bucket.machine("laptop")


def times_asked_for_removals(machine):
    return sum("coordinator.removing" in request.query.get("prefix", "") for request in machine.s3.requests)


def hold_that_waits(bucket, machine, name):
    """Start `hold`, and return once it has ended or has looked twice for running removals."""
    child = bucket.begin(machine, "hold", name, "-o", "json")
    wait_until(lambda: child.poll() is not None or times_asked_for_removals(machine) > 1)
    return child


def outcome(child):
    output, errors = child.communicate(timeout=120)
    assert output, errors
    return json.loads(output)


@pytest.mark.parametrize("remover", ["prune", pytest.param("delete", marks=pytest.mark.endurance)])
def test_a_hold_during_a_delete_in_flight_says_that_it_came_too_late(bucket, server, laptop, pool, remover):
    old, new = save(server), save(server)
    in_flight = server.s3.hold(of_copy("DELETE", old))
    request = ("POST", "/v1/prune", {}) if remover == "prune" else ("DELETE", f"/v1/snapshots/{old}")
    removal = pool.submit(server.request, *request)
    wait_until(lambda: in_flight.hits)

    holding = hold_that_waits(bucket, laptop, old)
    in_flight.release()
    assert actions(outcome(holding)) == {("s3", old): "failed"}
    assert (holding.returncode, removal.result().status) == (1, 200)
    assert (bucket.names(), bucket.noted("hold"), bucket.noted("removing")) == ({new}, set(), set())


@pytest.mark.endurance
def test_a_hold_wins_over_a_prune_that_has_not_yet_sent_its_delete(bucket, server, laptop, pool):
    old, new = save(server), save(server)
    announced = server.s3.hold(lambda request: "coordinator.removing" in request.path, times=1, response=True)
    removal = pool.submit(server.post, "/v1/prune", {})
    wait_until(lambda: announced.hits)

    holding = hold_that_waits(bucket, laptop, old)
    announced.release()
    assert actions(outcome(holding)) == {("s3", old): "held"}
    assert actions(removal.result().json())["s3", old] == "kept"
    assert bucket.names() == {old, new}


@pytest.mark.endurance
def test_a_hold_fails_clearly_while_the_delete_of_a_dead_or_unanswered_remover_may_still_arrive(
    bucket, server, laptop, pool
):
    unanswered, orphaned, untouched = (save(server) for _ in range(3))
    server.s3.reset(of_copy("DELETE", unanswered))
    assert server.request("DELETE", f"/v1/snapshots/{unanswered}?store=s3").status == 500
    in_flight = server.s3.hold(of_copy("DELETE", orphaned))
    pool.submit(server.request, "DELETE", f"/v1/snapshots/{orphaned}?store=s3")
    wait_until(lambda: in_flight.hits)
    server.kill()

    for child in [bucket.begin(laptop, "hold", name, "-o", "json") for name in (unanswered, orphaned)]:
        report = outcome(child)
        assert (child.returncode, report["copies"]) == (1, [])
        assert "may still go; try again, at the latest after 20" in report["errors"][0]
    assert bucket.noted("hold") == set()
    assert laptop.run("hold", untouched).returncode == 0

    for label in bucket.noted("removing"):
        key = f".metadata/coordinator.removing.{label}"
        bucket.write(key, json.dumps(json.loads(bucket.read(key)) | {"until": "2020-01-01T00:00:00Z"}))
    assert laptop.run("hold", unanswered).returncode == 0


def test_a_failed_hold_puts_back_the_hold_that_it_replaced(bucket, server):
    name = save(server)
    path, key = f"/v1/snapshots/{name}/hold", f".metadata/coordinator.hold.{name}"
    assert server.request("PUT", path, {}).status == 200
    endless = bucket.read(key)
    server.s3.answer(503, "SlowDown", lambda request: "removing" in request.query.get("prefix", ""))
    report = server.request("PUT", path, {"duration": "1h"}).json()
    assert (actions(report), report["status"]) == ({("local", name): "held"}, "partial")
    assert bucket.read(key) == endless


def test_a_key_that_may_not_delete_blocks_no_hold_and_piles_up_no_notes(bucket, server):
    old, _ = save(server), save(server)
    server.s3.answer(403, "AccessDenied", lambda request: request.method == "DELETE")
    for _ in range(3):
        assert server.post("/v1/prune", {}).status == 500
    assert len(bucket.noted("removing")) == 1
    assert actions(server.request("PUT", f"/v1/snapshots/{old}/hold", {}).json()) == {("s3", old): "held"}


@pytest.mark.endurance
def test_stores_that_take_no_write_stop_no_removal(bucket, laptop):
    name = save(laptop)
    laptop.s3.answer(507, "XMinioStorageFull", lambda request: request.method == "PUT")
    limited = ["sh", "-c", 'ulimit -f 0 && exec "$@"', "sh", *COORDINATOR]
    process.run([*limited, "delete", "--config", laptop.config_file, name])
    assert (list(laptop.snapshots.iterdir()), bucket.names()) == ([], set())


def test_a_hold_waits_for_a_removal_that_had_no_room_to_announce_itself(server, pool):
    """Such a remover locks the snapshot directory, as this test does."""
    name = save(server)
    directory = os.open(server.snapshots, os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_SH)
        holding = pool.submit(server.request, "PUT", f"/v1/snapshots/{name}/hold", {})
        wait_until(server.snapshots.with_name(".metadata").joinpath(f"coordinator.hold.{name}").exists)
        with pytest.raises(TimeoutError):
            holding.result(0.5)
        (server.snapshots / name).unlink()
    finally:
        os.close(directory)
    assert actions(holding.result().json()) == {("local", name): "failed", ("s3", name): "held"}


def test_a_prune_leaves_a_copy_that_took_the_name_of_the_one_it_chose(bucket, server, member, pool):
    old, _ = save(server), save(server)
    member.etcdctl("put", "/changed", old)
    other = save(server, "other")
    planned = server.s3.hold(lambda request: "coordinator.removing" in request.path, times=1)
    removal = pool.submit(server.post, "/v1/prune", {})
    wait_until(lambda: planned.hits)
    bucket.move(other, old)
    planned.release()
    assert actions(removal.result().json())["s3", old] == "kept"
    assert old in bucket.names()


@pytest.mark.endurance
@pytest.mark.parametrize("asked_for", ["name", "latest that is damaged", "point in time"])
def test_a_prune_during_the_download_does_not_break_a_restore(bucket, server, laptop, tmp_path, asked_for):
    arguments, needed = [], save(server)
    if asked_for == "name":
        arguments = [needed]
    elif asked_for == "point in time":
        server.settings["journal"] = True
        server.restart()
        wait_until(
            lambda: bucket.noted("journal") and server.get("/v1/snapshots").json()["journal"]["windows"]
        )
        server.settings["journal"] = False
        server.restart()
        arguments = ["--at-time", "now"]
    else:
        damaged = save(server)
        bucket.write(damaged, flipped(bucket.read(damaged)))
    names = bucket.names() if asked_for == "point in time" else [needed]
    download = laptop.s3.hold(lambda request: any(of_copy("GET", name)(request) for name in names))
    restoring = bucket.begin(laptop, "restore", *arguments, "--to", tmp_path / "restored", "-o", "json")
    wait_until(lambda: download.hits)

    reading = laptop.s3.requests[-1].path.rpartition("/")[2]
    assert server.request("DELETE", f"/v1/snapshots/{reading}").status == 409
    save(server), save(server)
    assert server.post("/v1/prune", {}).status == 200
    download.release()
    written = outcome(restoring)
    assert written["source"].endswith(reading) and written["source"] in written["held"]
    assert bucket.noted("hold") == {location.rpartition("/")[2] for location in written["held"]}


@pytest.mark.endurance
def test_a_restore_without_holds_writes_nothing_to_the_stores(bucket, laptop, tmp_path):
    name = save(laptop)
    metadata = laptop.snapshots.with_name(".metadata")
    before = {path: path.read_bytes() for path in metadata.iterdir()}
    laptop.s3.requests.clear()
    laptop.s3.ledger_requests.clear()
    done = laptop.run("restore", name, "--no-hold", "--to", tmp_path / "look", "-o", "json")
    assert (done.returncode, json.loads(done.stdout)["held"]) == (0, [])
    assert {request.method for request in laptop.s3.requests} <= {"GET", "HEAD"}
    assert {path: path.read_bytes() for path in metadata.iterdir()} == before
    assert not laptop.s3.ledger_requests


@pytest.mark.endurance
def test_a_refused_restore_takes_back_only_its_own_holds(bucket, server, laptop, tmp_path):
    used, newest = save(server), save(server)
    server.request("PUT", f"/v1/snapshots/{newest}/hold", {"duration": "1h"})
    before = bucket.read(key := f".metadata/coordinator.hold.{newest}")
    bucket.write(used, flipped(bucket.read(used)))
    assert laptop.run("restore", used, "--to", tmp_path / "restored").returncode == 1
    assert (bucket.noted("hold"), bucket.read(key)) == ({newest}, before)


@pytest.mark.endurance
def test_a_restore_holds_the_newest_good_round_of_its_own_cluster(bucket, server, make_etcd, tmp_path):
    used, _, good, suspect = (save(server) for _ in range(4))
    bucket.write(f".metadata/coordinator.suspect.{suspect}", "{}")
    shutil.rmtree(server.snapshots)
    other = bucket.machine("other", make_etcd(size=1, tls=False))
    bucket.move(save(other, "other"), f"other-n1-{int(suspect.rpartition('-')[2]) + 9}")
    assert server.run("restore", used, "--to", tmp_path / "restored").returncode == 0
    assert {name for name in bucket.noted("hold") if name.startswith("on-demand")} == {used, good}
