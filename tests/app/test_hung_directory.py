"""The snapshot directory hangs, as a dead NFS mount does. Only the local store may fail."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from coordinator.rig import binaries
from tests.support.hanging import Mount
from tests.support.machines import age_key
from tests.support.services import coordinator_on, local_copies
from tests.support.waiting import wait_until

pytestmark = pytest.mark.endurance  # A hang is only recognised after 10 s.


class Site:
    """A coordinator whose snapshot directory, and by default its state directory, lie on one mount."""

    def __init__(self, etcd, minio, directory, **settings):
        self.etcd, self.minio, self.bucket = etcd, minio, minio.create_bucket()
        self.mount = Mount(directory / "mount", directory / "control")
        s3, snapshots = minio.settings(self.bucket), directory / "mount" / "snapshots"
        self.instance = coordinator_on(etcd, directory, s3, etcd_snapshot_dir=snapshots, **settings)
        self.instance.env |= self.mount.env

    def save(self):
        copies = self.instance.post().json()["snapshots"]
        assert sorted(copy["store"] for copy in copies) == ["local", "s3"]
        return {copy["store"]: copy for copy in copies}

    def stores(self):
        return {
            store["store"]: store for store in self.instance.get("/v1/status", timeout=20).json()["stores"]
        }

    def segments(self):
        return set(self.minio.keys(self.bucket, ".metadata/coordinator.journal"))

    def wait_until_healed(self):
        self.mount.heal()
        wait_until(lambda: self.stores()["local"]["error"] is None, "the local store to heal")

    def is_whole_in_s3(self, copy, *options):
        return self.instance.run("verify", f"s3://{self.bucket}/{copy['name']}", *options).returncode == 0


@pytest.fixture
def make_site(lone_etcd, minio, tmp_path):
    sites = []

    def make(**settings):
        sites.append(Site(lone_etcd, minio, tmp_path, etcd_binary=binaries.find("etcd"), **settings))
        return sites[-1]

    yield make
    for site in sites:
        print(site.instance.log[-6000:])
        site.mount.heal()
        site.instance.close()


def test_the_service_goes_on_with_s3_and_heals_when_the_mount_returns(make_site, tmp_path):
    key_file, public = age_key(tmp_path / "key")
    site = make_site(journal=True, journal_interval="1s", encrypt_to=public)
    instance = site.instance.start()
    wait_until(lambda: local_copies(instance), "the journal's base")
    assert not any(copy["error"] for copy in site.save().values())

    site.mount.hang()
    with ThreadPoolExecutor(24) as pool:  # More callers than any pool has threads.
        assert all(stores["local"]["error"] for stores in pool.map(lambda _: site.stores(), range(24)))
    copies = site.save()
    assert "does not answer" in copies["local"]["error"] and not copies["s3"]["error"]
    stores = site.stores()
    assert "does not answer" in stores["local"]["error"] and stores["s3"]["error"] is None
    assert len(list(Path(f"/proc/{instance.pid}/task").iterdir())) < 100
    assert instance.get("/healthz").status == instance.get("/metrics", timeout=20).status == 200
    before = site.segments()
    site.etcd.etcdctl("put", "/during-the-hang", "1")
    wait_until(lambda: site.segments() - before, "a segment")
    assert instance.get("/v1/journal").json()["state"] == "writing"

    site.wait_until_healed()
    assert copies["s3"]["name"].endswith(".age")
    assert site.is_whole_in_s3(copies["s3"], "--identity-file", key_file)
    assert not any(copy["error"] for copy in site.save().values())
    assert copies["local"]["name"] not in local_copies(instance)

    site.mount.hang()  # Not yet noticed when the signal comes.
    instance.signal(signal.SIGTERM)
    assert instance.wait() == 0
    assert "Traceback" not in instance.log


def test_a_hang_in_the_middle_of_a_save_still_gives_s3_a_whole_copy(make_site, tmp_path):
    site = make_site(state_dir=tmp_path / "state")
    instance = site.instance.start()
    site.mount.hang(at="write")
    copies = site.save()
    assert "does not answer" in copies["local"]["error"] and not copies["s3"]["error"]
    assert "write" in site.mount.caught()

    site.wait_until_healed()
    assert site.is_whole_in_s3(copies["s3"])
    assert local_copies(instance) == []

    site.mount.hang(at="write")
    instance.post("/v1/snapshots", {"wait": False})
    wait_until(site.mount.caught, "the save to hang")
    instance.signal(signal.SIGTERM)
    wait_until(lambda: "stopping" in instance.log, "the stop to begin")
    instance.signal(signal.SIGTERM)
    assert instance.wait() == 0


def test_a_delete_that_was_given_up_does_not_happen_when_the_mount_returns(make_site, tmp_path):
    site = make_site(state_dir=tmp_path / "state")
    instance = site.instance.start()
    name = site.save()["local"]["name"]
    site.mount.hang(only=["statvfs", "unlink"])  # As when NFS answers the reads from its cache.
    assert "does not answer" in instance.request("DELETE", f"/v1/snapshots/{name}").text
    site.wait_until_healed()
    assert local_copies(instance) == [name]


def test_with_the_mount_already_dead_commands_end_and_say_why(make_site, tmp_path):
    site = make_site()
    instance = site.instance
    assert instance.run("save").returncode == 0
    site.mount.hang()

    def run(arguments):
        return instance.run(*arguments, timeout=180)

    with ThreadPoolExecutor(5) as pool:
        restoring = pool.submit(run, ["fetch", "latest", "--to", tmp_path / "fetched"])
        served, listed, saved, checked = pool.map(run, [["serve"], ["ls"], ["save", "-o", "json"], ["check"]])
    assert restoring.result().returncode == 0, restoring.result().stderr
    assert checked.returncode == 1 and "does not answer" in checked.stdout
    assert (served.returncode, listed.returncode, saved.returncode) == (2, 3, 3)
    for done in (served, listed, saved):
        assert "does not answer" in done.stderr and "Traceback" not in done.stderr
    assert f"s3://{site.bucket}/" in listed.stdout
    assert [copy["store"] for copy in json.loads(saved.stdout)["snapshots"] if not copy["error"]] == ["s3"]


def test_a_slow_disk_is_not_taken_for_a_hung_one(make_site):
    site = make_site()
    site.instance.start()
    site.mount.slow_down(12, only=["fsync"])
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(site.save)
        wait_until(lambda: len(site.mount.caught()) > 1, "the first slow fsync to end")
        site.mount.heal()
        assert not any(copy["error"] for copy in saving.result().values())
    assert "does not answer" not in site.instance.log


def test_a_snapshot_directory_that_cannot_be_written_still_gives_s3_its_copy(make_site, tmp_path):
    site = make_site(state_dir=tmp_path / "state")
    (tmp_path / "mount").write_text("A file stands where the mount should be.")
    done = site.instance.run("save", "-o", "json")
    errors = {copy["store"]: copy["error"] for copy in json.loads(done.stdout)["snapshots"]}
    assert done.returncode == 3 and errors["local"] and not errors["s3"]
