"""What the status, `check`, `verify`, drills and the metrics say of real kits, on a k3s host with MinIO."""

import asyncio
import json
import re

import pytest

from coordinator.backup.members.roster import Roster
from coordinator.config.settings import load
from coordinator.core.timeouts import Timeouts
from coordinator.datastores.etcd.members import Membership
from coordinator.kube.facts import Facts
from coordinator.rig.instance import write_config
from coordinator.status.check.kits import check_kits
from tests.support import kits
from tests.support.drills import drill
from tests.support.machines import age_key, give_uid
from tests.support.metrics import only_value
from tests.support.restores import flipped, invoke
from tests.support.services import coordinator_with, is_put, save, serving, unscheduled
from tests.support.waiting import async_wait_until

TOKEN = "/var/lib/rancher/k3s/server/token"
TIMEOUTS = Timeouts(status=60, kit_refresh=0.1, first_retry=0.02, kit_after_save=60, kit_listing=60)


@pytest.fixture
def key(tmp_path):
    """The private key's file, and the public key."""
    return age_key(tmp_path / "key")


@pytest.fixture
def settings(root, lone_etcd, folder, key):
    kits.server_host(root)
    give_uid(lone_etcd, kits.CLUSTER_UID)
    own = {"cluster-config": "off", "recovery-kit-to": key[1], "token-file": root / TOKEN[1:]}
    return unscheduled(lone_etcd, root / "disk") | folder.settings | own


def damage_archive(folder):
    """Flip a bit in the bucket's one kit. Return its name and its intact content."""
    [label] = folder.noted("kit-archive")
    name = f".metadata/coordinator.kit-archive.{label}"
    folder.write(name, flipped(intact := folder.read(name)))
    return name, intact


@pytest.mark.endurance
def test_the_commands_follow_a_kit_from_off_to_proven_to_damaged(settings, root, folder, key):
    def run(*args, code=0, **changes):
        config = write_config(root / "config.yaml", settings | changes)
        return invoke(*args, "-c", config, code=code)

    def check(*args, **options):
        findings = json.loads(run("check", "-o", "json", *args, **options).stdout)["findings"]
        about = ("recovery-kit-to", "this host", "rebuild", "kit", "open kit")
        return {f["check"]: f"{f['status']}: {f['detail']}" for f in findings if f["check"] in about}

    def verify(*args):
        done = run("verify", "latest", "--store=s3", "--depth=checksum", "-o", "json", *args)
        [copy] = json.loads(done.stdout)["copies"]
        assert copy["result"] == "good"
        return copy["recovery_kit"]

    off = {"recovery-kit-to": ""}
    ca_key = root / "var/lib/rancher/k3s/server/tls/server-ca.key"
    ca_key.rename(root / "aside")
    run("save", **off)
    found = check(**off)
    assert found["recovery-kit-to"].startswith("warning") and found["rebuild"].startswith("skipped: no: ")
    assert found["this host"].startswith("warning: its kit would lack") and ca_key.name in found["this host"]
    assert "Can rebuild:      no" in run("status", **off).stdout
    assert "Recovery kit: none" in run("verify", "latest", "--depth=checksum").stdout
    (root / "aside").rename(ca_key)

    other_file, settings["encrypt-to"] = age_key(root / "other")
    run("save")
    report = verify("--depth=pages", f"--identity-file={other_file}")
    assert (report["fits"], report["kits"][0]["opened"]) == (True, False)
    said = run("status", code=3).stdout
    assert "Can rebuild:      unproven" in said and key[1] in said and settings["encrypt-to"] not in said
    assert "the cluster? unproven\n  " in said
    remedy = re.search("coordinator (verify [^']*) KEY", said)[1]
    assert "Recovery kit: fits, and was opened (from n1)" in run(*remedy.split(), key[0]).stdout
    assert "alone rebuild the cluster? yes" in run("status").stdout
    (both := root / "both").write_text(key[0].read_text() + other_file.read_text())
    assert [text[:3] for text in check(f"--identity-file={both}").values()] == ["ok:"] * 3

    name, intact = damage_archive(folder)
    assert check(code=1)["kit"].startswith("failed: The recovery kit of n1 in S3 is damaged")
    assert verify()["fits"] is False
    assert "kit of n1 in S3 is damaged" in run("status", code=3).stdout
    folder.write(name, intact)
    assert verify()["fits"] is True
    run("status")

    kits.put(root, TOKEN, "a-rotated-token")
    run("save", **off)
    assert verify()["summary"].startswith("none has this snapshot's token")
    assert "has the token of the newest snapshot" in run("status", code=3).stdout


async def test_a_drill_proves_the_key_and_marks_only_what_is_damaged_in_the_store(settings, folder, key):
    async with coordinator_with(settings, timeouts=TIMEOUTS) as coordinator:
        await save(coordinator)
    settings |= {"identity-file": key[0], "drill-depth": "pages"}
    async with coordinator_with(settings, timeouts=TIMEOUTS) as coordinator:
        await drill(coordinator)
        assert (await coordinator.status.current()).rebuild.answer == "yes"

        blobs = coordinator.storage.s3.blobs
        read = blobs.read_at_most

        async def misread(*args):
            return flipped(await read(*args))

        blobs.read_at_most, errors = misread, []
        await drill(coordinator, report_error=errors.append)
        assert "the fault is on the way" in errors[0] and not folder.noted("kit-damage")

        blobs.read_at_most = read
        damage_archive(folder)
        await drill(coordinator)
        status = await coordinator.status.current()
    assert (status.verdict, status.rebuild.answer) == ("at-risk", "no")
    assert "SHA-256" in status.rebuild.kits[0].damage


@pytest.mark.endurance
async def test_a_service_tells_of_a_changed_kit_that_the_store_refuses(settings, root, folder, s3_proxy, key):
    folder.write_note("key-proof", "earlier", recipient=key[1])
    settings |= {"etcd-s3-endpoint": s3_proxy.url}
    async with serving(settings, timeouts=TIMEOUTS) as coordinator:
        assert coordinator.status.own_kit().is_starting

        async def says(*expected):
            status = await coordinator.status.current()
            await coordinator.rebuild_gauges.measure()
            gauges = [only_value(coordinator, name) for name in ("store_can_rebuild", "store_kit_problems")]
            return (status.verdict, status.rebuild.answer, *gauges) == expected

        await save(coordinator)
        await async_wait_until(lambda: says("protected", "yes", 1, 0))
        s3_proxy.answer(403, "AccessDenied", is_put)
        kits.put(root, "/etc/rancher/k3s/registries.yaml", {"mirrors": {}})
        await async_wait_until(lambda: says("at-risk", "no", 0, 1))
        assert "could not be stored in S3" in (await coordinator.status.current()).rebuild.missing[0]


async def test_check_takes_the_flags_from_the_node_where_the_unit_is_not_seen(root):
    kits.server_host(root, "rke2")
    (root / "usr/local/lib/systemd/system/rke2-server.service").unlink()
    flags = {"node-name": "n1", "recovery-kit-to": age_key(root / "key")[1]}

    async def findings(**node_arguments):
        (roster := asyncio.Future()).set_result(
            Roster(Facts(node_arguments=node_arguments), Membership("", ()), {})
        )
        return {f.check: f.status for f in await check_kits(load(flags, {}).settings, roster)}

    assert await findings() == {"this host": "failed", "rebuild": "warning"}
    assert await findings(n1='["server"]') == {"this host": "ok", "rebuild": "warning"}
