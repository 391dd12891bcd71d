"""The release fills a disk, a bucket and a state directory, and is killed. The present code takes over."""

import io
import zipfile
from types import SimpleNamespace

import pytest

from coordinator.rig.instance import BlockingApiClient
from tests.released.facts import assert_kept, json_values
from tests.released.sites import JOURNAL, TIMEOUT, body, journal_of, names_in, wait_for_journal
from tests.released.versions import PRESENT
from tests.support.fault_proxy import FaultProxy
from tests.support.services import ask
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.released, pytest.mark.timeout(900)]

KINDS = {"plain": "", "zipped": ".zip", "encrypted": ".zip.age"}
ONE_NODE = {"nodes": ["n1"]}
KEY = {"Idempotency-Key": "before-the-upgrade"}


class Upgrade:
    """What the release left behind, and what etcd held at each point."""

    def __init__(self, site, proxy, old):
        self.site, self.proxy, self.old = site, proxy, old
        self.copies, self.points = {}, []
        self.service_options = {"encrypt_to": site.recipient, "etcd_snapshot_compress": True, **JOURNAL}

    def instance(self, version, node="n1", **options):
        instance = self.site.instance(version, node, etcd_s3_endpoint=self.proxy.endpoint, **options)
        instance.settings["api-token"] = None  # So that one is generated into the state directory.
        return instance

    def remember(self, label, save):
        _, keys = self.site.write()
        round_ = save()
        self.copies[label] = SimpleNamespace(**names_in(round_), keys=keys, round=round_)

    def post(self, label, prefix, status=201, **options):
        request = {"name": prefix, **ONE_NODE}
        self.remember(label, lambda: body(self.api.post(body=request, **options), status))

    def record_a_journal_and_drill_it(self):
        service = self.instance(self.old, drill_schedule_cron="@every 2s", **self.service_options).start()
        self.token = (self.site.directory / "n1" / "state" / "token").read_text().strip()
        api = BlockingApiClient(service.url, self.token)
        wait_for_journal(api)
        self.points.append(self.site.write())
        wait_until(lambda: journal_of(api)["drill"], "a drill of the journal", 3 * TIMEOUT, interval=0.5)
        service.stop()

    def save_without_a_service(self):
        plain = self.instance(self.old)
        # Without the API server, the release does not learn the cluster's UID.
        zipping = self.instance(self.old, kube=False, etcd_snapshot_compress=True)
        self.remember("plain", lambda: ask(plain, "save", "--node=n1", "--name=kept"))
        self.remember("zipped", lambda: ask(zipping, "save", "--node=n1", "--name=kept"))

    def serve_until_killed(self):
        service = self.instance(self.old, **self.service_options).start()
        self.api = BlockingApiClient(service.url, self.token)
        self.post("encrypted", "kept", headers=KEY)
        for label in ("held", "held for a time", "not held"):
            self.post(label, "aging")
        self.post("damaged", "rotten")
        for label, request in (("held", None), ("held for a time", {"duration": "30d"})):
            body(self.api.request("PUT", f"/v1/snapshots/{self.copies[label].local}/hold", request))
        self.points.append(self.site.write())
        self.windows = wait_for_journal(self.api, self.points[-1][0])

        self.proxy.answer(403, "AccessDenied", lambda request: "/late-" in request.path)
        self.post("waiting", "late", 500)
        self.post("called off", "late", 500)
        service.kill()
        self.proxy.clear()

    def delete_and_verify(self):
        # Another node cannot see the waiting upload, so only its marker in S3 calls that off.
        ask(self.instance(self.old, "n2"), "delete", self.copies["called off"].local)
        assert any(name.startswith(".metadata/coordinator.deleted.") for name in self.site.in_s3())

        commands, minio = self.instance(self.old), self.site.rig.minio
        key = self.site.key(self.copies["damaged"].s3)
        content = bytearray(minio.read(self.site.bucket, key))
        content[len(content) // 2] ^= 1
        minio.client.put_object(Bucket=self.site.bucket, Key=key, Body=bytes(content))
        ask(commands, "verify", self.copies["damaged"].s3, "--depth=checksum", code=1)
        ask(commands, "verify", self.copies["plain"].s3, "--depth=pages")

    def take_over(self):
        self.listings = [ask(self.instance(version), "ls") for version in (self.old, PRESENT)]
        self.records = self.site.rig.kube.records()
        self.points.append(self.site.write())  # While no journal runs.
        assert self.copies["waiting"].s3 not in self.site.in_s3()
        self.service = self.instance(PRESENT, etcd_snapshot_retention=1, **self.service_options).start()
        self.api = BlockingApiClient(self.service.url, self.token)
        self.empty_machine = self.instance(PRESENT, "elsewhere", kube=False)


@pytest.fixture(scope="module")
def upgrade(old, make_site):
    site = make_site()
    with FaultProxy(site.rig.minio.url) as proxy:
        upgrade = Upgrade(site, proxy, old)
        upgrade.record_a_journal_and_drill_it()
        upgrade.save_without_a_service()
        upgrade.serve_until_killed()
        upgrade.delete_and_verify()
        upgrade.take_over()
        yield upgrade
        print(upgrade.service.log)


def test_ls_shows_all_that_the_release_showed(upgrade):
    def facts(listing):
        journal = listing["journal"]
        copies = {item["spec"]["location"]: item for item in listing["items"]}
        return json_values({**copies, "drill": journal["drill"], **dict(enumerate(journal["windows"]))})

    before, after = (set(facts(listing)) for listing in upgrade.listings)
    for mark in ("drill-result = 'good'", "drill-result = 'damaged'", "held-until = 'released'"):
        assert any(fact.endswith(mark) for fact in before), mark
    assert_kept(before, after)


def test_the_status_shows_the_old_verdicts_and_holds(upgrade):
    rounds = body(upgrade.api.get("/v1/status"))["rounds"]
    shown = {copy["name"]: copy for round_ in rounds for copy in round_["copies"] if copy["store"] == "s3"}
    states = {label: shown[upgrade.copies[label].s3]["state"] for label in (*KINDS, "damaged")}
    assert states == dict.fromkeys(KINDS, "good") | {"damaged": "damaged"}
    assert shown[upgrade.copies["held"].s3]["hold"]["until"] is None
    assert shown[upgrade.copies["held for a time"].s3]["hold"]["until"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_is_verified_fetched_and_restored(upgrade, kind):
    site, copy = upgrade.site, upgrade.copies[kind]
    assert copy.s3.endswith(KINDS[kind])
    verified = ask(upgrade.service, "verify", copy.local, "--depth=pages")["copies"]
    assert [found["result"] for found in verified] == ["good", "good"]

    content = (site.directory / "n1" / "snapshots" / copy.local).read_bytes()
    if kind != "plain":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            content = archive.read(archive.namelist()[0])
    ask(upgrade.empty_machine, "fetch", copy.s3, "--to", file := site.new_path())
    assert file.read_bytes() == content
    assert site.restored(upgrade.empty_machine, copy.s3) == copy.keys


def test_a_damaged_copy_gives_way_to_the_local_one(upgrade):
    copy = upgrade.copies["damaged"]
    refused = upgrade.empty_machine.run("fetch", copy.s3, "--to", file := upgrade.site.new_path())
    assert refused.returncode == 1 and not file.exists()
    assert upgrade.site.restored(upgrade.service, copy.local) == copy.keys


def test_holds_stop_delete_and_prune_while_other_old_copies_age_out(upgrade):
    def stores_with(label):
        copy, site = upgrade.copies[label], upgrade.site
        return (site.directory / "n1" / "snapshots" / copy.local).exists() + (copy.s3 in site.in_s3())

    labels = ("held", "held for a time", "not held")
    for label in labels[:2]:
        assert body(upgrade.api.request("DELETE", f"/v1/snapshots/{upgrade.copies[label].s3}"), 409)[
            "refused"
        ]
    body(upgrade.api.post(body={"name": "aging"}), 201)
    body(upgrade.api.post("/v1/prune", {"name": "aging"}))
    assert list(map(stores_with, labels)) == [2, 2, 0]


def test_the_waiting_upload_arrives_and_the_deleted_one_does_not(upgrade):
    site, copy = upgrade.site, upgrade.copies["waiting"]
    wait_until(lambda: copy.s3 in site.in_s3(), "the waiting upload", TIMEOUT)
    wait_until(lambda: not body(upgrade.api.get("/v1/status"))["pending_uploads"], "all uploads", TIMEOUT)
    assert upgrade.copies["called off"].s3 not in site.in_s3()
    assert site.restored(upgrade.empty_machine, copy.s3) == copy.keys


def test_the_token_the_rounds_and_their_idempotency_keys_are_remembered(upgrade):
    assert BlockingApiClient(upgrade.service.url, "another-token").get("/v1/status").status == 401
    for copy in (upgrade.copies["encrypted"], upgrade.copies["waiting"]):
        found = body(upgrade.api.get(f"/v1/rounds/{copy.round['id']}"))
        assert (found["status"], names_in(found)) == (copy.round["status"], names_in(copy.round))
    again = body(upgrade.api.post(body={"name": "kept", **ONE_NODE}, headers=KEY), 201)
    assert again["id"] == upgrade.copies["encrypted"].round["id"]


def test_the_journal_goes_on_in_its_window_and_restores_each_point(upgrade):
    points = [*upgrade.points, upgrade.site.write()]
    windows = wait_for_journal(upgrade.api, points[-1][0])
    assert [(w["first_revision"], w["base"]) for w in windows] == [
        (w["first_revision"], w["base"]) for w in upgrade.windows
    ]
    for revision, keys in points:
        assert upgrade.site.restored(upgrade.empty_machine, "--at-revision", revision) == keys


def test_the_records_of_the_old_copies_stay(upgrade):
    def identities(records):
        return {
            (r["spec"]["location"], r["metadata"]["uid"])
            for r in records
            if "/kept-" in r["spec"]["location"]
        }

    def reconciled():
        return "\ncoordinator_last_reconcile_timestamp_seconds 0.0" not in upgrade.api.get("/metrics").text

    wait_until(reconciled, "a reconcile", TIMEOUT)
    assert_kept(identities(upgrade.records), identities(upgrade.site.rig.kube.records()))
