"""What the status, `check`, `verify`, drills and the metrics say of real kits, on a k3s host with MinIO."""

import json

import pytest

from coordinator.core.timeouts import Timeouts
from coordinator.rig.instance import write_config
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


def test_the_commands_follow_a_kit_from_off_to_proven_to_damaged(settings, root, folder, key):
    def run(*args, code=0, **changes):
        config = write_config(root / "config.yaml", settings | changes)
        return invoke(*args, "-c", config, code=code)

    def check(*args, **options):
        findings = json.loads(run("check", "-o", "json", *args, **options).stdout)["findings"]
        about = ("recovery-kit-to", "this host", "rebuild", "kit", "open kit")
        return {f["check"]: f"{f['status']}: {f['detail']}" for f in findings if f["check"] in about}

    def verify(*args):
        done = run("verify", "latest", "--store=s3", "--depth=pages", "-o", "json", *args)
        [copy] = json.loads(done.stdout)["copies"]
        assert copy["result"] == "good"
        return copy["recovery_kit"]

    off, with_key = {"recovery-kit-to": ""}, f"--identity-file={key[0]}"
    ca_key = root / "var/lib/rancher/k3s/server/tls/server-ca.key"
    ca_key.rename(root / "aside")
    run("save", **off)
    found = check(**off)
    assert found["recovery-kit-to"].startswith("warning") and found["rebuild"].startswith("skipped: no: ")
    assert found["this host"].startswith("warning: its kit would lack") and ca_key.name in found["this host"]
    assert "Can rebuild:      no" in run("status", **off).stdout
    assert "Recovery kit: none" in run("verify", "latest", "--depth=checksum").stdout
    (root / "aside").rename(ca_key)

    run("save")
    assert "Can rebuild:      unproven" in run("status", code=3).stdout
    report = verify(f"--identity-file={age_key(root / 'other')[0]}")
    assert (report["fits"], report["kits"][0]["opened"], folder.noted("key-proof")) == (True, False, set())
    assert verify(with_key)["summary"] == "fits, and was opened (from n1)"
    assert "alone rebuild the cluster? yes" in run("status").stdout
    assert {text.partition(":")[0] for text in check(with_key).values()} == {"ok"}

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
