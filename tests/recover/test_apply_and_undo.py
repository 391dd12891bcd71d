"""`recover apply` and `recover undo` run a procedure's steps, resume them, and take them back."""

import asyncio
import itertools
import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from coordinator.core.errors import NotFoundError, TransientError
from coordinator.host.machine import Machine
from coordinator.recover import own_service, waits
from coordinator.recover.records import RECORDS, is_under_way
from tests.recover.toy import (
    DATABASE,
    GATE,
    OWN_CONFIG,
    OWN_PROGRAM,
    OWN_UNIT,
    START,
    TOKEN,
    TOKEN_FILE,
    ToyHost,
    toy_kit,
)
from tests.support import kits, snapshots
from tests.support.hosts import write_script
from tests.support.recovery import finish, tree
from tests.support.waiting import wait_until

pytestmark = pytest.mark.server  # Each starts several programs, which is too slow for `make test-fast`.
KILLED = -signal.SIGKILL


@pytest.fixture
def host(tmp_path, monkeypatch):
    return ToyHost(tmp_path, monkeypatch)


def removals(output):
    return [shlex.split(line)[2] for line in output.splitlines() if line.startswith("  rm -r ")]


def test_a_rollback_is_applied_once_undone_and_applied_anew(host):
    plan, before = host.fill().plan(), host.state()
    output = host.here("apply", plan, "--yes")
    assert [line[:11] for line in output.splitlines() if line.startswith("Step")] == [
        f"Step {number} of 7" for number in range(1, 8)
    ]
    assert [call.removeprefix("systemctl ") for call in host.changing_calls()] == [
        *(f"stop {OWN_UNIT}", "stop toy", "start toy", f"restart {OWN_UNIT}")
    ]
    assert host.revision() == START and host.record().phase == "applied"
    assert removals(output) == [str(host.path("/var/lib/toy/.before-recovery-one"))]
    assert "Secrets and private keys" in output and output.endswith(f"recover apply {plan.name}\n")
    assert list(host.store.parent.glob(".metadata/coordinator.hold.*")), "the snapshot is held"

    applied, calls = host.tree(), host.calls()
    output = host.here("apply", plan)
    assert "already" in output and "Next:" in output and (host.tree(), host.calls()) == (applied, calls)
    assert "It puts back" in host.here("undo", "--dry-run") and host.tree() == applied

    host.settings = {"no-such-setting": True}  # Undo ignores them.
    [kept] = removals(host.here("undo", "--yes"))
    assert (
        host.state() == before
        and host.revision(f"{kept.removeprefix(str(host.root))}/member/snap/db") == START
    )
    assert "undone already" in host.here("undo", "--yes", code=1)

    host.settings = {"etcd-snapshot-dir": host.store, "node-name": "cp1"}
    assert removals(host.here("apply", plan, "--yes")) == [
        str(host.path("/var/lib/toy/.before-recovery-one-2"))
    ]
    host.undo()
    assert host.state() == before and len(list(host.root.rglob("db"))) == 3


def test_several_recoveries_are_undone_newest_first(host):
    before = host.fill().state()
    host.here("apply", host.plan(id="z-first"), "--yes")
    host.here("apply", host.plan(id="a-second", start_revision=START * 2), "--yes")
    assert "is a-second, not z-first" in host.here("undo", "--yes", "--plan", "z-first", code=1)
    assert "run 'coordinator save'" in host.here("undo", "--yes") and host.revision() == START
    # A repeated command takes back nothing more.
    assert "add --plan z-first" in host.here("undo", "--yes", code=1) and host.revision() == START
    host.here("undo", "--yes", "--plan", "z-first")
    assert host.state() == before


def test_an_empty_host_gets_its_files_and_its_coordinator_from_the_kit(host):
    write_script(host.path(OWN_PROGRAM), "")
    plan, before, store = host.plan(toy_kit()), host.tree(), tree(host.store.parent)
    shown = host.here("apply", plan, "--dry-run")
    assert f"  {TOKEN_FILE} (mode 0640)" in shown and "/etc/toy/link -> token" in shown
    assert (host.tree(), tree(host.store.parent), host.changing_calls()) == (before, store, [])

    before = host.state()
    # The old host's settings name files that an empty one lacks.
    host.settings |= {
        name: host.path(f"/etc/toy/{name}") for name in ("etcd-cacert", "token-file", "kubeconfig")
    }
    done = host.apply(plan, "--log-level", "debug")
    files = host.tree()
    assert files[TOKEN_FILE] == (0o100640, TOKEN.encode()) and files["/etc/toy"][0] == 0o40750
    assert files[OWN_CONFIG][1] == b"journal: true\n" and files[f"/etc/{OWN_UNIT}"][0] == 0o40700
    assert host.unit_is("active", OWN_UNIT) and host.unit_is("enabled", OWN_UNIT)
    assert not removals(done.stdout) and "warning" not in done.stderr
    assert TOKEN not in shown + done.stdout + done.stderr + host.record().model_dump_json() + str(
        host.calls()
    )
    assert "will no longer serve the cluster" in host.here("undo", "--yes")
    assert host.state() == before


def test_it_says_what_keeps_the_kits_coordinator_from_starting(host):
    output = host.here("apply", host.plan(toy_kit(settings=b"identity-file: /root/age.key\n")), "--yes")
    [warning] = [line for line in output.splitlines() if "backups have not resumed" in line]
    assert OWN_PROGRAM in warning and "/root/age.key" in warning and f"systemctl start {OWN_UNIT}" in warning
    assert host.unit_is("enabled", OWN_UNIT) and not host.unit_is("active", OWN_UNIT)


def test_a_host_that_has_only_lost_its_data_keeps_its_coordinators_settings(host):
    kits.put(host.root, OWN_CONFIG, "newer: settings")
    host.unit(OWN_UNIT, enabled=True)
    host.here("apply", host.plan(toy_kit()), "--yes")
    assert host.path(OWN_CONFIG).read_text() == "newer: settings" and host.unit_is("active", OWN_UNIT)


def test_undo_starts_a_coordinator_again_that_was_installed_since_the_recovery(host):
    host.fill().unit(OWN_UNIT)
    assert "rollout restart" in host.here("apply", host.plan(), "--yes")
    host.unit(OWN_UNIT, active=True)
    host.here("undo", "--yes")
    assert f"systemctl stop {OWN_UNIT}" in host.calls() and host.unit_is("active", OWN_UNIT)


def test_the_last_step_resumes_without_the_settings_that_it_has_replaced(host):
    plan = host.plan(toy_kit())
    systemctl = (host.bin / "systemctl").read_text()
    host.program("systemctl", f'[ "$1" != enable ] || exit 1\n{systemctl}')
    assert "stopped in step 7" in host.here("apply", plan, "--yes", code=1)
    host.program("systemctl", systemctl)
    host.settings = {}
    host.here("apply", plan, "--yes")
    assert host.unit_is("enabled", OWN_UNIT)


def test_it_asks_on_a_terminal_and_refuses_without_one(host):
    plan, before = host.fill().plan(), host.tree()
    assert "add --yes" in host.here("apply", plan, code=2)
    assert "--wait: " in host.here("apply", plan, "--wait", "soon", code=2)
    ours, theirs = pty.openpty()
    try:
        child = host.begin("recover", "apply", plan, stdin=theirs)
        assert child.stderr.read(6) == "Go on?"
        child.send_signal(signal.SIGINT)
        assert "nothing was changed" in finish(child, 1).stderr and host.tree() == before
        os.write(ours, b"y\n")
        host.run("recover", "apply", plan, stdin=theirs)
        assert host.revision() == START
    finally:
        os.close(ours)
        os.close(theirs)


def test_a_waiting_host_ends_with_3_blocks_other_plans_and_stops_again_after_a_reboot(host):
    gate, plan = kits.put(host.root, GATE, "closed"), host.fill().plan()
    output = host.here("apply", plan, "--yes", "--wait", "0", code=3)
    assert f"waits for cp9; run 'coordinator recover apply {plan.name}'" in output
    assert not host.unit_is("active", "toy") and is_under_way()
    assert "plan one is unfinished" in host.here("apply", host.plan(id="two"), "--yes", code=1)
    assert "another plan with the id" in host.here("apply", host.plan(start_revision=77), "--yes", code=1)

    host.unit("toy", active=True)
    child = host.begin("recover", "apply", plan, "--yes")
    assert any(line.startswith("Waiting for cp9; run") for line in child.stdout)
    assert not host.unit_is("active", "toy")
    gate.unlink()
    finish(child)
    assert host.unit_is("active", "toy") and host.revision() == START and not is_under_way()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_stops_it_with_the_ways_on(host, number):
    plan = host.fill().plan()
    host.patch += "; import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # Also under nohup.
    gate = kits.put(host.root, GATE, "closed")
    done = host.apply(plan, at_step="Wait.", signal=number, code=1)
    assert "stopped in step 5 of 7. This host's services may be down" in done.stdout
    assert f"run: coordinator recover apply {plan}" in done.stdout and "recover undo" in done.stdout
    gate.unlink()
    assert "Step 1 " not in host.here("apply", plan, "--yes") and host.revision() == START


def test_a_failed_download_stops_nothing_and_gives_way_to_another_plan(host):
    plan, good, before = host.fill().plan(), host.snapshot.read_bytes(), host.state()
    host.snapshot.write_bytes(snapshots.flipped(good))
    assert "No service was stopped" in host.here("apply", plan, "--yes", code=1)
    host.here("undo", "--yes")
    assert host.state() == before and host.changing_calls() == []
    host.here("apply", plan, "--yes", code=1)
    host.snapshot.write_bytes(good)
    host.here("apply", host.plan(id="two"), "--yes")
    host.here("undo", "--yes")
    assert host.state() == before and "nothing to undo" in host.here("undo", "--yes", code=1)


def test_undo_refuses_without_a_usable_record_or_what_was_moved_aside(host):
    assert "nothing to undo" in host.here("undo", "--yes", code=1)
    plan = host.fill().plan()
    [aside] = removals(host.here("apply", plan, "--yes"))
    calls, [file] = host.calls(), host.path(RECORDS).iterdir()
    os.rename(aside, host.directory / "elsewhere")
    assert f"is gone: {aside}/member" in host.here("undo", "--yes", code=1)
    record = file.read_text()
    for content, text in (
        (json.dumps(json.loads(record) | {"version": 2}), "use the release"),
        (record[:200], "is damaged"),
        ("[]", "is damaged"),
    ):
        file.write_text(content)
        assert text in host.here("undo", "--yes", code=1) and text in host.here(
            "apply", plan, "--yes", code=1
        )
    assert host.calls() == calls and host.revision() == START


def test_an_unfinished_undo_must_be_finished_first(host):
    plan, before = host.fill().plan(), host.state()
    host.here("apply", plan, "--yes")
    host.undo(at_step="Put back.", code=KILLED)
    assert "run 'coordinator recover undo' again" in host.here("apply", plan, "--yes", code=1)
    host.here("undo", "--yes")
    assert host.state() == before


def test_an_undo_whose_old_data_does_not_start_gives_way_to_a_plan(host):
    plan = host.fill().plan()
    host.here("apply", plan, "--yes")
    host.unit("toy", active=True, start="exit 1")
    assert "or apply a plan" in host.here("undo", "--yes", code=1)
    host.unit("toy", start="true")
    host.here("apply", plan, "--yes")
    assert host.revision() == START and not is_under_way()


def test_a_recovery_that_can_be_neither_finished_nor_undone_names_the_way_out(host):
    gate = kits.put(host.root, GATE, "closed")
    host.here("apply", host.fill().plan(), "--yes", "--wait", "0", code=3)
    shutil.rmtree(host.path("/var/lib/toy/.before-recovery-one"))
    [record], other = host.path(RECORDS).iterdir(), host.plan(id="two", start_revision=START * 2)
    for refused in (host.here("undo", "--yes", code=1), host.here("apply", other, "--yes", code=1)):
        assert f"move {record} away" in refused
    record.unlink()
    gate.unlink()
    host.here("apply", other, "--yes")
    assert host.revision() == START * 2


def test_what_an_undo_has_kept_survives_the_loss_of_its_record(host):
    plan = host.fill().plan()
    host.here("apply", plan, "--yes")
    host.path(DATABASE).write_bytes(b"written since the recovery")
    [kept] = removals(host.here("undo", "--yes"))
    shutil.rmtree(host.path(RECORDS))
    host.here("apply", plan, "--yes")
    assert Path(kept, "member/snap/db").read_bytes() == b"written since the recovery"


@pytest.mark.endurance
@pytest.mark.parametrize(
    ("empty", "stride"), [(False, 1), (True, 7), pytest.param(True, 1, marks=pytest.mark.exhaustive)]
)
def test_apply_and_undo_are_killed_after_each_change(tmp_path, monkeypatch, empty, stride):
    """Odd runs resume the killed apply, and even ones undo it. Each undo is killed too, at the same count."""
    finished = []
    for point in itertools.count(1, stride):
        with monkeypatch.context() as patch:
            host = ToyHost(tmp_path / str(point), patch)
            write_script(host.path(OWN_PROGRAM), "")
            plan = host.plan(toy_kit()) if empty else host.fill().plan()
            before = host.state()
            code = host.apply(plan, after_change=point, code=None).returncode
            assert code in (0, KILLED)
            if point % 2 or code == 0:
                host.here("apply", plan, "--yes")
                files, units = host.state()
                assert host.revision() == START and files.pop(DATABASE)
                finished.append((files, units))
            if host.undo(after_change=point, code=None).returncode and host.record().phase != "undone":
                host.here("undo", "--yes")
            assert host.state() == before, point
        if code == 0:
            break
    assert point > 20 and all(state == finished[-1] for state in finished)


async def test_a_wait_for_this_host_ends_with_its_remedy(monkeypatch):
    monkeypatch.setattr(waits, "HOST_SECONDS", 0.05)
    said = []
    with pytest.raises(TransientError, match="for etcd; read its log"):
        await waits.PollingWaits(timedelta(hours=1), said.append).for_host(
            "etcd", lambda: asyncio.sleep(0, False), "read its log"
        )
    assert said == ["Waiting for etcd."]


async def test_a_program_gets_no_secrets_and_its_daemons_do_not_hold_it_up(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "of-the-bucket")
    program = write_script(tmp_path / "p", f"sleep 200 &\necho $! > {tmp_path}/pid\nenv >&2\nexit 4")
    try:
        done = await Machine().run([program], timeout=100, variables={"GIVEN": "1"})
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert done.code == 4 and "GIVEN=1" in done.output and "of-the-bucket" not in done.output
    with pytest.raises(NotFoundError):
        await Machine().run([tmp_path / "missing"], timeout=100)


def test_a_program_dies_with_the_command_that_runs_it(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    program = write_script(tmp_path / "p", f"exec sleep 1000 > {fifo}")
    call = f"m.Machine().run([{str(program)!r}], timeout=999)"
    code = f"import asyncio, {Machine.__module__} as m; asyncio.run({call})"
    with subprocess.Popen([sys.executable, "-c", code]) as command, fifo.open() as held:
        command.kill()
        assert held.read() == ""  # It ends when its only writer does.


def test_the_charts_pod_on_this_node_is_restarted(rig):
    def pods():
        return {pod["metadata"]["name"]: pod for pod in rig.kube.call("GET", path)["items"]}

    path, said = "/api/v1/namespaces/kube-system/pods", []
    for name, node, app in (("ours", "n1", OWN_UNIT), ("peer", "n2", OWN_UNIT), ("other", "n1", "dns")):
        spec = {"nodeName": node, "containers": [{"name": "c", "image": "i"}]}
        metadata = {"name": name, "labels": {"app.kubernetes.io/name": app}}
        rig.kube.call("POST", path, {"metadata": metadata, "spec": spec})
    try:
        job = SimpleNamespace(host=SimpleNamespace(node="n1"), say=said.append)
        assert asyncio.run(own_service._restart_pod(job, rig.kube.kubeconfig))
        assert [name for name, pod in pods().items() if "deletionTimestamp" in pod["metadata"]] == ["ours"]
        assert not asyncio.run(own_service._restart_pod(job, rig.kube.kubeconfig.with_name("missing")))
        assert "kube-system/ours" in said[0] and "rollout restart" in said[1]
    finally:
        rig.kube.call("DELETE", f"{path}?gracePeriodSeconds=0")
        wait_until(lambda: not pods())
