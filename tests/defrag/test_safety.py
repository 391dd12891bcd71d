"""What a run waits for and what stops it, on real etcd. Single calls are held back to fix the order."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import UTC, datetime
from unittest.mock import patch

import pytest
from aetcd import rpc
from structlog.testing import capture_logs

from coordinator.api.in_process import open_coordinator
from coordinator.config.settings import load
from coordinator.core.errors import BusyError, PermanentError, TransientError
from coordinator.datastores.etcd.locks import MemberLocks
from coordinator.defrag.members import Deadlines
from coordinator.defrag.models import DefragRequest
from coordinator.rig.instance import write_config
from tests.defrag.clusters import actions, defrag, fragment, leader, put, sizes
from tests.support.corruption import raise_alarm
from tests.support.services import coordinator_with, save, unscheduled
from tests.support.waiting import async_wait_until

BRISK = Deadlines(stream_poll=0.05)


def opened(etcd, directory, **more):
    """Return a coordinator that finds every member worth defragmenting."""
    return coordinator_with(unscheduled(etcd, directory) | {"defrag-threshold": 0} | more)


class Held:
    """Holds the calls of a method back until `go` is set."""

    def __init__(self, owner, name):
        self.reached, self.go = asyncio.Event(), asyncio.Event()
        original = getattr(owner, name)

        async def held(*args):
            self.reached.set()
            await self.go.wait()
            return await original(*args)

        setattr(owner, name, held)


def after_each_member(coordinator, act):
    """Call `act` with the URL of each member that has been defragmented and has caught up."""
    upkeep = coordinator.defrag.members.upkeep
    original = upkeep.catch_up

    async def catch_up(url, seconds):
        await original(url, seconds)
        await asyncio.to_thread(act, url)

    upkeep.catch_up = catch_up


def logged(logs, text):
    return async_wait_until(lambda: any(text in line["event"] for line in logs), text)


async def test_a_save_of_another_process_waits_for_the_member_and_then_succeeds(lone_etcd, tmp_path):
    async with opened(lone_etcd, tmp_path) as one, opened(lone_etcd, tmp_path) as other:
        held = Held(one.defrag.members.upkeep, "defragment")
        running = asyncio.create_task(defrag(one))
        await held.reached.wait()
        streams = lone_etcd["n1"].snapshot_streams()
        with capture_logs() as logs:
            saving = asyncio.create_task(save(other, tick=datetime.now(UTC)))
            await logged(logs, "a save waits")
        assert "another process is defragmenting" in (await defrag(other)).error
        with pytest.raises(BusyError):
            await defrag(one)
        assert lone_etcd["n1"].snapshot_streams() == streams
        held.go.set()
        assert [(await task).status for task in (running, saving)] == ["ok", "ok"]


async def test_a_member_is_left_alone_while_another_process_saves_it(lone_etcd, tmp_path):
    async with opened(lone_etcd, tmp_path) as one, opened(lone_etcd, tmp_path) as other:
        held = Held(other.datastore, "read_snapshot")
        saving = asyncio.create_task(save(other))
        await held.reached.wait()
        one.defrag.members.deadlines = replace(BRISK, streams=0.1)
        assert "was still being read" in (await defrag(one)).error
        one.defrag.members.deadlines = BRISK
        run = await one.defrag.start_defrag(DefragRequest())
        await async_wait_until(lambda: "defragmenting" in run.activity)
        held.go.set()
        assert ((await one.defrag.get_defrag(run.id, 60)).status, (await saving).status) == ("ok", "ok")


@pytest.mark.endurance
@pytest.mark.etcd_versions
async def test_it_waits_for_a_stalled_stream_of_another_program_while_saves_go_on(lone_etcd, tmp_path):
    fragment(lone_etcd, 16)  # More than gRPC buffers.
    async with opened(lone_etcd, tmp_path) as coordinator:
        coordinator.defrag.members.deadlines = BRISK
        with lone_etcd.channel(small_window=True) as channel, capture_logs() as logs:
            stalled = rpc.MaintenanceStub(channel).Snapshot(rpc.SnapshotRequest())
            next(stalled)
            running = asyncio.create_task(defrag(coordinator))
            await logged(logs, "another program is reading")
            assert put(lone_etcd) and (await save(coordinator)).status == "ok"
            assert not running.done()
            stalled.cancel()
        assert (await running).status == "ok"
    assert sizes(lone_etcd)["n1"] < 1 << 20


async def test_a_suspended_holder_keeps_saves_waiting_only_until_its_deadline(tmp_path):
    locks = MemberLocks(tmp_path)
    async with asyncio.timeout(30), locks.defragmenting(1, 0, -5), locks.streaming(1):
        assert (tmp_path / "locks" / "1.defrag").read_text().isdigit()


async def test_a_run_waits_for_the_lock_that_the_run_before_it_is_still_releasing(tmp_path):
    locks, releases = MemberLocks(tmp_path), []
    locks._release = releases.append
    async with locks.one_run():
        pass
    take = locks._take

    def take_then_release(*args):
        taken = take(*args)
        releases[0].close()
        return taken

    locks._take = take_then_release
    async with locks.one_run():
        assert releases[0].closed
    releases[1].close()


async def test_where_no_lock_can_be_made_a_save_goes_on_and_defrag_refuses(tmp_path):
    (tmp_path / "locks").touch()
    locks = MemberLocks(tmp_path)
    async with locks.streaming(1):
        with pytest.raises(PermanentError, match="cannot lock"):
            await AsyncExitStack().enter_async_context(locks.one_run())


@pytest.mark.endurance
@pytest.mark.parametrize("scope", ["cluster", "node"])
async def test_the_pause_of_a_member_is_a_note_only_while_it_is_defragmented(scope, lone_etcd, tmp_path):
    async with opened(lone_etcd, tmp_path, scope=scope, **{"api-token": "t" * 32}) as coordinator:
        monitor = coordinator.rounds.members
        held = Held(coordinator.defrag.members.upkeep, "defragment")
        coordinator.defrag.members.deadlines = Deadlines(rewrite=0.2)
        running = asyncio.create_task(defrag(coordinator))
        await held.reached.wait()
        lone_etcd["n1"].freeze()
        [reason] = await monitor.reasons()
        assert (reason.level, "n1 is being defragmented" in reason.text) == ("note", True)
        assert scope == "cluster" or (await monitor.own_state()).paused  # As its peers are told.
        held.go.set()
        assert (await running).status == "failed"
        [reason] = await monitor.reasons()
        assert (reason.level, "n1 does not answer now" in reason.text) == ("problem", True)


@pytest.mark.endurance
async def test_the_leader_comes_last_even_if_it_changes(etcd, tmp_path):
    order, by_url = [], {member.client_url: member.node for member in etcd.members}
    async with opened(etcd, tmp_path) as coordinator:
        first, second, third = (step.node for step in (await defrag(coordinator, dry_run=True)).members)
        assert third == leader(etcd)
        heir = coordinator.rosters.last_seen().members[second].id

        def note_and_move(url):
            order.append(by_url[url])
            if len(order) == 1:
                etcd.etcdctl("move-leader", f"{heir:x}", node=leader(etcd))

        after_each_member(coordinator, note_and_move)
        assert (await defrag(coordinator)).status == "ok"
    assert order == [first, third, second]


@pytest.mark.endurance
async def test_it_stops_at_the_first_unhealthy_member_and_does_not_start_with_one(etcd, tmp_path):
    async with opened(etcd, tmp_path) as coordinator:
        victim = (await defrag(coordinator, dry_run=True)).members[1].node
        after_each_member(coordinator, lambda _: etcd[victim].kill())
        run = await defrag(coordinator)
        assert actions(run) == ["defragmented", "not-reached", "not-reached"]
        assert f"the member on {victim} is not healthy" in run.error
        again = await defrag(coordinator)
        assert (again.status, again.round) == ("failed", None)


@pytest.mark.endurance
async def test_after_a_timeout_no_other_member_is_touched(etcd, tmp_path):
    async with opened(etcd, tmp_path) as coordinator:
        members = coordinator.defrag.members
        slow = etcd[(await defrag(coordinator, dry_run=True)).members[0].node]
        members.deadlines = Deadlines(rewrite=0.2)
        held = Held(members.upkeep, "defragment")
        running = asyncio.create_task(defrag(coordinator))
        await held.reached.wait()
        slow.freeze()
        held.go.set()
        run = await running
        assert actions(run) == ["failed", "not-reached", "not-reached"]
        assert "may still be defragmenting" in run.error
        members.deadlines = Deadlines(answer=0.5)
        assert "is not healthy" in (await defrag(coordinator)).error


async def test_without_a_good_snapshot_only_nospace_goes_on(lone_etcd, tmp_path):
    lost = {"name": "vault", "url": (tmp_path / "not-mounted").as_uri()}
    given = unscheduled(lone_etcd, tmp_path) | {"defrag-threshold": 0, "destinations": [lost]}
    settings = load({}, {}, str(write_config(tmp_path / "config.yaml", given))).settings
    async with open_coordinator(settings) as coordinator:
        run = await defrag(coordinator)
        assert (actions(run), "no good snapshot" in run.error) == (["not-reached"], True)
        raise_alarm(lone_etcd, "NOSPACE", "n1")
        run = await defrag(coordinator)
        assert run.alarm_cleared and "the snapshot lacks a copy: the vault copy" in " ".join(run.warnings)


async def test_its_snapshots_do_not_pile_up_and_displace_no_other(lone_etcd, tmp_path):
    async with opened(lone_etcd, tmp_path, **{"etcd-snapshot-retention": 1}) as coordinator:
        others = [await save(coordinator, tick=datetime.now(UTC)), await save(coordinator)]
        runs = [await defrag(coordinator) for _ in range(2)]
    kept = {path.name for path in (tmp_path / "snapshots").iterdir()}
    assert kept == {*runs[-1].snapshots, *(round_.snapshots[0].name for round_ in others)}


async def test_history_that_the_journal_lacks_is_compacted_only_on_request(lone_etcd, tmp_path):
    first, last = put(lone_etcd), [put(lone_etcd) for _ in range(3)][-1]
    async with opened(lone_etcd, tmp_path, journal=True, **{"journal-interval": "100ms"}) as coordinator:
        coordinator.defrag.members.deadlines = replace(BRISK, journal=0)
        assert "--allow-journal-gap" in (await defrag(coordinator, compact=True)).remedy
        assert lone_etcd.etcdctl("get", "/probe", f"--rev={first}")
        upkeep = coordinator.defrag.members.upkeep
        with patch.object(upkeep, "defragment", side_effect=TransientError("its disk is full")):
            run = await defrag(coordinator, compact=True, allow_journal_gap=True)
        assert (run.status, f"compacted up to revision {last}" in run.warnings[-1]) == ("failed", True)
        run = await defrag(coordinator, compact=True, allow_journal_gap=True)
        assert (run.compacted_to, "so it gets a gap" in run.warnings[-1]) == (last, True)
