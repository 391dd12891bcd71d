"""What only a directory destination does: it notices a missing mount, and copes with shared file systems.

Here a share is "unmounted" by renaming it. `real_mounts.py` repeats the main cases with real mounts.
"""

import asyncio
import errno
import json
import os
import shlex
import shutil
import stat
import sys
import threading
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from coordinator.backends import part_files
from coordinator.backends.mount_guard import NotMountedError
from coordinator.config.addresses import Address
from coordinator.config.destinations import Destination
from coordinator.config.directory import LocalSnapshots
from coordinator.core import disks, mounts
from coordinator.core.errors import NameTakenError, PermanentError, TransientError
from coordinator.repository.note_types import Hold
from coordinator.repository.storage import LocalStore, open_repository
from coordinator.rig import process
from tests.backends.real_mounts import NO_NAMESPACE
from tests.support.other_sites import directory_store, files_in, refuse_links_and_locks
from tests.support.stores import LARGE, NAME, SMALL, STAMP, read, sha256
from tests.support.waiting import async_wait_until

OTHER = "on-demand-n1-1729894290"


class Share:
    """A directory that can be swapped for an empty one, as an unmount does."""

    def __init__(self, home):
        self.path, self.away, self.state = home / "my share", home / "away", home / "state"
        self.path.mkdir()

    def open(self, **options):
        return directory_store(self.path, **{"state": self.state} | options)

    def unmount(self):
        self.path.rename(self.away)
        self.path.mkdir()

    def mount(self):
        self.path.rmdir()  # It fails if anything was written beneath.
        self.away.rename(self.path)


@pytest.fixture
def share(tmp_path):
    return Share(tmp_path)


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """Replaces the host's mount tables. Only the root file system is mounted, and nothing is declared."""
    for name in ("MOUNTINFO", "FSTAB", "SYSTEMD_UNITS"):
        monkeypatch.setattr(mounts, name, tmp_path / name)
    mounts.MOUNTINFO.write_text("1 1 8:1 / / rw - ext4 /dev/sda1 rw\n")
    mounts.SYSTEMD_UNITS.mkdir()


def escaped(path):
    return str(path).replace(" ", "\\040")


async def assert_every_call_fails(store, put, match):
    calls = [
        store.list,
        lambda: store.stat(NAME),
        lambda: read(store),
        lambda: store.read_again(NAME, len),
        lambda: put(store, name=OTHER),
        lambda: store.delete(NAME),
        lambda: store.sweep(store.now()),
        lambda: store.notes.all(Hold),
        lambda: store.notes.get(Hold, NAME),
        lambda: store.notes.put(NAME, Hold()),
        lambda: store.blobs.read("segment"),
        lambda: store.blobs.write("segment", SMALL),
        store.backend.facts,
    ]
    for call in calls:
        with pytest.raises(NotMountedError, match=match):
            await call()


async def test_a_copy_is_a_private_file_of_its_own_with_its_sidecar_inside(share, tmp_path):
    local = LocalStore(tmp_path / "db" / "snapshots", "n1")
    async with local.open_spool() as spool:
        spool.write(SMALL)
        spool.seal(sha256(SMALL))
        for store in (local, share.open()):
            await store.put(NAME, spool, STAMP)

    assert files_in(share.path).keys() == {NAME, f".metadata/{NAME}"}
    assert (share.path / NAME).stat().st_nlink == (local.directory / NAME).stat().st_nlink == 1
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in share.path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


async def test_a_directory_is_never_created(tmp_path, put):
    await assert_every_call_fails(
        directory_store(tmp_path / "nfs" / "prod"), put, "prod does not exist; mount"
    )
    assert not (tmp_path / "nfs").exists()


async def test_an_empty_mount_point_fails_here_after_a_restart_and_in_a_drill(share, put):
    copy = await put(store := share.open())
    address = TypeAdapter(Address).validate_json(TypeAdapter(Address).dump_json(store.backend.address))
    stores = [store, share.open(), open_repository(address, "k3s")]
    share.unmount()
    for store in stores:
        await assert_every_call_fails(store, put, "is not mounted")
    share.mount()
    assert [await store.list() for store in stores] == [[copy]] * 3
    [record] = share.state.rglob("*.json")
    assert json.loads(record.read_bytes())["version"] == 1


async def test_a_node_that_has_only_read_remembers_and_a_fresh_machine_writes_nothing(share, put, tmp_path):
    early = share.open()
    assert await early.list() == []
    copy = await put(share.open(state=None))
    before = sorted(tmp_path.rglob("*"))
    assert await share.open().list() == [copy]
    assert sorted(tmp_path.rglob("*")) == before

    share.state.mkdir()
    await share.open().list()
    share.unmount()
    for store in (early, share.open()):
        await assert_every_call_fails(store, put, "is not mounted")


async def test_the_remedy_accepts_a_replaced_share_for_every_node(share, put, tmp_path):
    nodes = [share.open(), share.open(state=tmp_path / "n2")]
    for store in nodes:
        await put(store)
    share.unmount()
    await put(share.open(state=None), name=OTHER)  # Somebody else's marker proves nothing.
    with pytest.raises(NotMountedError) as raised:
        await nodes[0].list()
    process.run(shlex.split(raised.value.remedy.partition("run: ")[2]))
    assert [[copy.name for copy in await store.list()] for store in nodes] == [[OTHER]] * 2


async def test_an_unmount_in_mid_upload_leaves_nothing_on_either_side(share, open_spool):
    progress = []
    async with open_spool() as spool:
        spool.write(LARGE)
        upload = asyncio.create_task(share.open().put(NAME, spool, STAMP, progress.append))
        await async_wait_until(lambda: progress)
        share.unmount()
        spool.seal(sha256(LARGE))
        with pytest.raises(NotMountedError):
            await upload
    share.mount()
    assert files_in(share.path) == {}


async def test_a_call_that_has_begun_stays_on_the_share(share, put):
    await put(store := share.open())

    async def unmount_and_go_on():
        share.unmount()
        await store.notes.put(NAME, Hold())
        return await store.list()

    assert len(await store.backend.batch("test", NAME, unmount_and_go_on)) == 1
    share.mount()
    assert await store.notes.get(Hold, NAME)


async def test_a_broken_state_directory_stops_only_a_destination_that_looks_empty(share, put):
    await put(share.open())
    next(share.state.rglob("*.json")).write_text("{")
    await put(share.open(), name=OTHER)
    share.unmount()
    await assert_every_call_fails(share.open(), put, "cannot tell whether")
    share.mount()

    shutil.rmtree(share.state)
    share.state.touch()
    await put(store := share.open())
    share.unmount()
    await assert_every_call_fails(store, put, "is not mounted")


@pytest.mark.parametrize("declared_in", ["fstab", "unit", "setting"])
async def test_a_declared_mount_point_must_be_mounted_at_first_use(share, put, tables, tmp_path, declared_in):
    point, options = escaped(share.path), {"mount": share.path} if declared_in == "setting" else {}
    if declared_in == "fstab":
        mounts.FSTAB.write_text(f"#x {tmp_path} nfs\n\n/dev/a none swap\nnas:/x\t{point}/ nfs nofail 0 0\n")
    if declared_in == "unit":
        (mounts.SYSTEMD_UNITS / "x.mount").write_text(f"[Mount]\nWhat=nas:/x\nWhere={share.path}\n")
    (share.path / "prod").mkdir()
    (tmp_path / "link").symlink_to(share.path)
    with mounts.MOUNTINFO.open("a") as table:  # An automounter's trigger, and systemd's ReadWritePaths.
        table.write(f"2 1 0:40 / {point} rw - autofs systemd-1 rw\n")
        table.write(f"3 1 8:1 {point} {point} rw shared:1 - ext4 /dev/sda1 rw\n")
    places = [share.path, share.path / "prod", share.path / "absent"]
    for directory in places + ([] if options else [tmp_path / "link"]):
        await assert_every_call_fails(directory_store(directory, **options), put, "my share is not mounted")
    assert list(share.path.rglob("*")) == [share.path / "prod"]
    assert await directory_store(share.path, mount=Path("/")).list() == []

    with mounts.MOUNTINFO.open("a") as table:
        table.write(f"4 3 0:41 / {point} rw - nfs4 nas:/x rw\n")
    await put(store := directory_store(share.path / "prod", **options))
    assert (await store.backend.facts()).mount == mounts.Mount(share.path, "nfs4")


@pytest.mark.parametrize(
    "target", ["db", "db/snapshots", "db/snapshots/inner", "db/snapshots-sqlite", "db/.metadata"]
)
async def test_a_link_to_the_local_snapshots_is_refused(tmp_path, put, target):
    (tmp_path / target).mkdir(parents=True)
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(PermanentError, match="overlaps the local snapshots"):
        await put(directory_store(tmp_path / "link", local=LocalSnapshots(tmp_path / "db" / "snapshots")))
    assert os.listdir(tmp_path / target) == []


async def test_on_the_local_disk_the_reserve_stays_free_but_holds_are_written(share, put, tmp_path):
    store = share.open(local=LocalSnapshots(tmp_path / "db" / "snapshots", disk_reserve=100))
    facts = await store.backend.facts()
    assert facts.shares_local_disk and facts.spare_bytes < 0
    for call in (lambda: put(store), lambda: store.blobs.write("segment", SMALL)):
        with pytest.raises(PermanentError, match=r"No space left.*make room there"):
            await call()
    await store.notes.put(NAME, Hold())
    assert list(files_in(share.path)) == [f".metadata/coordinator.hold.{NAME}"]


@pytest.mark.parametrize(
    ("code", "kind", "remedy"),
    [
        (errno.EDQUOT, PermanentError, "make room there"),
        (errno.EACCES, PermanentError, "no_root_squash"),
        (errno.ESTALE, TransientError, "check the mount"),
    ],
)
async def test_an_error_at_the_flush_leaves_nothing(share, put, monkeypatch, code, kind, remedy):
    await put(store := share.open())
    before = files_in(share.path)

    def fail(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(kind, match=f"cannot write {share.path / OTHER}: {os.strerror(code)}; .*{remedy}"):
        await put(store, name=OTHER)
    assert files_in(share.path) == before


async def test_a_link_whose_answer_was_lost_is_a_success(share, put, monkeypatch):
    link = os.link

    def link_twice(*args):
        link(*args)
        link(*args)

    monkeypatch.setattr(os, "link", link_twice)
    copy = await put(share.open())
    assert copy.origin and await share.open().list() == [copy]


@pytest.mark.parametrize("links", [True, False])
async def test_of_nodes_that_race_for_a_new_directory_and_one_name_one_wins(share, put, monkeypatch, links):
    if not links:
        refuse_links_and_locks(monkeypatch)
    nodes = [share.open(state=share.state / str(number)) for number in range(6)]
    writes = (put(store, b"from %d" % number) for number, store in enumerate(nodes))
    results = await asyncio.gather(*writes, return_exceptions=True)
    [winner] = [result for result in results if not isinstance(result, NameTakenError)]
    assert [await store.list() for store in nodes] == [[winner]] * 6
    assert sha256(await read(nodes[0])) == winner.sha256 and len(files_in(share.path)) == 2


@pytest.mark.parametrize(("folder", "suffix"), [("", ""), ("coordinator-sqlite/.metadata", ".sqlite")])
async def test_leftovers_go_by_name_or_by_age_and_a_live_upload_stays(share, put, folder, suffix):
    whole, other = NAME + suffix, OTHER + suffix
    await put(store := share.open(), name=whole)
    kept = files_in(share.path)
    parts = [part_files.PartFile(share.path / ".metadata", name) for name in (whole, other, "live")]
    for part in parts:
        part.finish()
    (share.path / folder / other).touch()  # A writer without hard links died after it had reserved the name.
    os.utime(parts[0].path, (0, 0))

    await store.sweep(store.now())
    assert [part.path.exists() for part in parts] == [False, True, True]
    await store.clear_remains(other, "round-1")
    assert files_in(share.path) == kept | {f".metadata/{parts[2].path.name}": b""}


async def test_a_hung_share_stops_only_its_own_store_and_heals(share, put, tmp_path, monkeypatch):
    await put(store := share.open())
    local, wake, opened = LocalStore(tmp_path / "db" / "snapshots", "n1"), threading.Event(), os.open

    def hang(path, *args, **options):
        if path == share.path:
            wake.wait()
        return opened(path, *args, **options)

    monkeypatch.setattr(os, "open", hang)
    store.backend.disk.stall_seconds = 0.25
    try:
        calls = [put(store, name=OTHER), *(store.list() for _ in range(3 * disks.THREADS))]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        # No `DiskHungError`, which would make the save look for another place for its spool.
        assert {type(error) for error in errors} == {TransientError}
        assert "does not answer" in str(errors[0])
        assert await put(local) == await local.stat(NAME)
    finally:
        store.backend.disk.stall_seconds = disks.STALL_SECONDS
        wake.set()

    async def is_healed():
        [listed] = await asyncio.gather(store.list(), return_exceptions=True)
        return isinstance(listed, list) and files_in(share.path).keys() == {NAME, f".metadata/{NAME}"}

    await async_wait_until(is_healed)


def options_of(url, **keys):
    return Destination.model_validate({"name": "nfs", "url": url} | keys).options(Path("/state"))


@pytest.mark.parametrize("url", ["file:///mnt/a b", "file://localhost/mnt/a%20b/", "file:////mnt//./a b"])
def test_the_spellings_of_a_url(url):
    options = options_of(url, mount="/mnt/")
    assert (options.directory, options.mount) == (Path("/mnt/a b"), Path("/mnt"))


@pytest.mark.parametrize(
    ("url", "keys", "message"),
    [
        ("file://relative", {}, "three slashes"),
        ("file://nas/export", {}, "mount it"),
        ("file:///", {}, "below /"),
        ("file:///mnt/a?ro", {}, r"\?"),
        ("file:///mnt/100%", {}, "%25"),
        ("file:///mnt/%ff", {}, "not UTF-8"),
        ("file:///mnt/%00", {}, "control character"),
        ("file:///mnt/../etc", {}, r"'\.\.'"),
        ("file:///mnt/a", {"mount": "/srv"}, "or a directory above it"),
        ("file:///mnt/a", {"mount": "mnt"}, "or a directory above it"),
    ],
)
def test_an_unfit_url_or_mount_is_refused(url, keys, message):
    with pytest.raises(ValueError, match=message):
        options_of(url, **keys)


@pytest.mark.real_command
def test_with_real_mounts(tmp_path):
    command = [sys.executable, "-m", "tests.backends.real_mounts", tmp_path]
    done = process.run(command, env={"PYTHONPATH": str(Path(__file__).parents[2])}, check=False)
    if done.returncode == NO_NAMESPACE:
        pytest.skip("this user may not mount in a private namespace")
    assert done.returncode == 0, done.stderr
