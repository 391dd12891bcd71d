"""From stored bytes to a checked snapshot, and the commands on files from other tools.

Such a file is a bare copy of member/snap/db, or a snapshot in a gzip file or a larger zip.
"""

import asyncio
import bz2
import gzip
import io
import json
import lzma
import subprocess
import tarfile
import zipfile
from types import SimpleNamespace

import pyrage
import pytest

from coordinator.core.errors import DamagedError, PermanentError, TransientError
from coordinator.restore import unpack as unpacking
from coordinator.restore.loading import load_first_intact
from coordinator.restore.output_files import open_draft_file
from coordinator.restore.sources import RestoreSource
from coordinator.rig import binaries
from coordinator.rig.etcd import restored
from coordinator.rig.instance import write_config
from tests.support import snapshots
from tests.support.machines import QUICK
from tests.support.restores import flipped, invoke, samples, tree
from tests.support.snapshots import zipped, zipped_together

GOOD = snapshots.good(page_size=1024)
KEY = pyrage.x25519.Identity.generate()


def source_of(read):
    return SimpleNamespace(location="the copy", copy=None, read=read, skip_hash_check=False)


def source_with(*chunks):
    async def read():
        for chunk in chunks:
            yield chunk

    return source_of(read)


async def plain(data, chunk=1 << 20, keys=()):
    chunks = (data[offset : offset + chunk] for offset in range(0, len(data), chunk))
    written = []
    assert await unpacking.unpack(source_with(*chunks), keys, written.append)
    return b"".join(written)


# As RKE1 packs a snapshot, and as macOS packs a folder.
RKE1 = {"backup/2021-01-08T21:16:56Z_etcd": GOOD, "etc/kubernetes/cluster.rkestate": b'{"desiredState": {}}'}
MACOS = {
    "backup/": b"",
    "backup/.DS_Store": b"\0\0\0\1Bud1" + bytes(6000),
    "backup/pki.bundle.tar.gz": gzip.compress(bytes(9000)),
    "backup/other.zip": zipped(b"PK\x07\x08" * 9, streamed=True),
    "backup/snapshot": GOOD,
    "__MACOSX/backup/._snapshot": b"\0\5\x16\7",
    "backup/empty": b"",
}
FORMS = {
    "gzip": gzip.compress(GOOD),
    "gzip-members": gzip.compress(GOOD[:999]) + gzip.compress(GOOD[999:]) + bytes(512),
    "gzip-in-zip": zipped_together({"notes": b"text", "snapshot.gz": gzip.compress(GOOD)}),
    "zip-in-gzip": gzip.compress(zipped(GOOD)),
    "encrypted-gzip": pyrage.encrypt(gzip.compress(GOOD), [KEY.to_public()]),
    "rke1": zipped_together(RKE1, streamed=True),
    "macos": zipped_together(MACOS),
    "macos-streamed-zip64": zipped_together(MACOS, streamed=True, zip64=True),
    "macos-stored": zipped_together(MACOS, method=zipfile.ZIP_STORED),
    "macos-stored-streamed": zipped_together(MACOS, method=zipfile.ZIP_STORED, streamed=True),
    "plain": GOOD,
    "python": zipped(GOOD),
    "streamed": zipped(GOOD, streamed=True),
    "stored": zipped(GOOD, method=zipfile.ZIP_STORED),
    "zip64": zipped(GOOD, zip64=True),
    "streamed-zip64": zipped(GOOD, streamed=True, zip64=True),
    "stored-zip64": zipped(GOOD, method=zipfile.ZIP_STORED, zip64=True),
    "encrypted-zip": pyrage.encrypt(zipped(GOOD), [KEY.to_public()]),
}


@pytest.mark.parametrize("form", FORMS)
async def test_every_form_unpacks_however_it_is_chunked(form):
    for chunk in (3 if len(FORMS[form]) < 4000 else 29, 1000, 1 << 20):
        assert await plain(FORMS[form], chunk, [KEY]) == GOOD


@pytest.mark.parametrize(
    "arguments",
    [
        "- s",
        "o.zip s",
        "-9 o.zip s",
        "-0 o.zip s",
        "-fz o.zip s",
        "-0 -fz o.zip s",
        "-r o.zip d s",
        "-r - d s",
        "-0 -r - s d",
    ],
)
async def test_the_zip_program_is_understood(arguments, tmp_path):
    (tmp_path / "s").write_bytes(GOOD)
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "state").write_text("{}")
    done = subprocess.run(
        [binaries.find("zip"), "-q", *arguments.split()], cwd=tmp_path, capture_output=True, check=True
    )
    assert await plain(done.stdout or (tmp_path / "o.zip").read_bytes()) == GOOD


@pytest.mark.parametrize("wrap", [bytes, zipped, gzip.compress])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("flipped", "does not match its SHA-256 trailer"),
        ("truncated", "without a SHA-256 trailer"),
        ("without_trailer", "without a SHA-256 trailer.*--skip-hash-check.*coordinator rescue"),
        ("with_broken_pages", "matches its checksum, but its database is damaged"),
    ],
)
async def test_each_kind_of_damage_is_caught_and_named(damage, words, wrap, tmp_path):
    (path := tmp_path / "copy").write_bytes(wrap(snapshots.DAMAGES[damage](GOOD)))
    async with open_draft_file(tmp_path) as draft:
        with pytest.raises(DamagedError, match=f"{path} .*{words}"):
            await load_first_intact([RestoreSource(f"file://{path}")], [], draft, None, pages=True)


@pytest.mark.parametrize("form", ["streamed", "stored-zip64", "rke1", "gzip"])
async def test_a_flipped_bit_in_a_compressed_copy_is_damage_or_harmless(form):
    """Never another kind of error, at which `latest` would stop instead of trying the next copy."""
    data, caught = FORMS[form], 0
    places = [(offset, bit) for offset in range(6, 10) for bit in range(8)]
    places += [(offset, offset % 8) for offset in [*range(70), *range(-110, 0), *range(70, len(data), 499)]]
    for offset, bit in places:
        try:
            assert await plain(snapshots.flipped(data, offset, bit)) == GOOD
        except DamagedError:
            caught += 1
    assert caught > len(places) / 3


@pytest.mark.parametrize("form", ["plain", "streamed", "stored", "encrypted-zip", "rke1", "gzip"])
async def test_a_copy_cut_anywhere_is_damaged(form):
    data = FORMS[form]
    for size in (0, 2, 20, 40, 300, len(data) // 2, *range(len(data) - 100, len(data), 11)):
        with pytest.raises(DamagedError):
            await plain(data[:size], keys=[KEY])


async def test_an_intact_zip_of_another_method_is_not_called_damaged():
    with pytest.raises(PermanentError, match="unzip it") as caught:
        await plain(zipped(GOOD, method=zipfile.ZIP_BZIP2))
    assert not isinstance(caught.value, DamagedError)


async def test_a_name_that_climbs_is_ignored(tmp_path, monkeypatch):
    (inner := tmp_path / "inner").mkdir()
    monkeypatch.chdir(inner)
    for name in ("../escaped", str(tmp_path / "escaped")):
        assert await plain(zipped(GOOD, name)) == GOOD
    assert list(tmp_path.rglob("*")) == [inner]


def tarred(data):
    with tarfile.open(fileobj=(target := io.BytesIO()), mode="w:gz") as archive:
        (entry := tarfile.TarInfo("snapshot")).size = len(data)
        archive.addfile(entry, io.BytesIO(data))
    return target.getvalue()


@pytest.mark.parametrize(
    ("pack", "words"),
    [
        (lambda data: zipped_together({"one": data, "two": data}), "more than one snapshot.*'one' and 'two'"),
        (tarred, "tar archive.*unpack it"),
        (lzma.compress, "xz data.*unpack it"),
        (bz2.compress, "bzip2 data.*unpack it"),
        (lambda data: gzip.compress(pyrage.encrypt(data, [KEY.to_public()])), "age file.*unpack it"),
        (lambda data: gzip.compress(gzip.compress(gzip.compress(data))), "layers.*unpack it"),
    ],
)
async def test_an_intact_snapshot_that_cannot_be_taken_out_is_not_called_damaged(pack, words):
    with pytest.raises(PermanentError, match=words) as caught:
        await plain(pack(GOOD))
    assert not isinstance(caught.value, DamagedError)


@pytest.mark.parametrize("keys", [(), (KEY,)])
async def test_a_stored_copy_that_was_replaced_by_another_format_is_damaged(keys):
    other = lzma.compress(GOOD)
    source = source_with(pyrage.encrypt(other, [KEY.to_public()]) if keys else other)
    source.copy = SimpleNamespace(sha256="0" * 64)
    with pytest.raises(DamagedError, match="SHA-256 in its sidecar"):
        await unpacking.unpack(source, keys, None)


async def test_a_zip_without_a_snapshot_is_refused():
    with pytest.raises(DamagedError, match="none of the files in the zip"):
        await plain(zipped_together({"cluster.rkestate": b"{}", "folder/": b""}))


@pytest.mark.parametrize(
    ("pack", "head", "words", "most"),
    [
        (zipped, b"", "limit", 0),
        (zipped, GOOD, "limit", 4 << 20),
        (gzip.compress, b"", "does not begin like", 0),
        (gzip.compress, GOOD, "limit", 4 << 20),
    ],
    ids=["zip of zeros", "zip with a header", "gzip of zeros", "gzip with a header"],
)
async def test_a_bomb_is_stopped_early_and_unfolds_in_small_pieces(pack, head, words, most, monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_SNAPSHOT_BYTES", 4 << 20)
    source, sizes = source_with(pack(head + bytes(16 << 20))), []
    with pytest.raises(PermanentError, match=words):
        await unpacking.unpack(source, [], lambda data: sizes.append(len(data)))
    # Pieces that still wait for the writer's thread are dropped at the error, so there is no lower bound.
    assert sum(sizes) <= most and max(sizes, default=0) <= 1 << 20


@pytest.mark.parametrize("form", ["plain", "encrypted-zip"])
async def test_a_failed_download_is_not_taken_for_damage(form):
    async def read():
        yield FORMS[form][:500]
        raise TransientError("the line dropped")

    with pytest.raises(TransientError, match="the line dropped"):
        await unpacking.unpack(source_of(read), [KEY], None)


async def test_a_stalled_download_can_be_cancelled():
    stalled, closed = asyncio.Event(), asyncio.Event()

    async def read():
        try:
            yield GOOD[:500]
            stalled.set()
            await asyncio.Event().wait()
        finally:
            closed.set()

    task = asyncio.create_task(unpacking.unpack(source_of(read), [], None))
    await stalled.wait()
    task.cancel()
    await asyncio.wait([task], timeout=30)
    assert task.cancelled() and closed.is_set()


FLAG = "--skip-hash-check"
SETTINGS = b"/registry/configmaps/shop/settings"
SHOP = snapshots.good({SETTINGS: b"value"})
BARE = snapshots.without_trailer(SHOP)


@pytest.mark.etcd_versions
def test_a_bare_copy_of_a_members_database_restores_with_the_flag(site, make_etcd, tmp_path):
    etcd = make_etcd(size=1, tls=False, extra_args=QUICK)
    etcd.etcdctl("put", "/a", "1")
    etcd.etcdctl("snapshot", "save", tmp_path / "unused")  # Makes etcd commit the write to its database.
    etcd.stop()
    (bare := tmp_path / "db").write_bytes((etcd["n1"].data_dir / "member/snap/db").read_bytes())

    for command in (("restore", "--to", site.out / "new"), ("verify",), ("objects",)):
        assert FLAG in site.run(*command, bare, code=1).stderr
    assert tree(site.out) == {}

    assert "has no checksum" in site.run("restore", bare, FLAG, "--to", site.out / "new").stderr
    with restored(site.out / "new") as new:
        assert new.keys() == {b"/a": b"1"}
    site.run("restore", bare, FLAG, "--to-data-dir", site.out / "data")
    assert (site.out / "data/member/snap/db").is_file()


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zipped])
def test_fetch_turns_a_bare_database_into_an_ordinary_snapshot(tmp_path, pack):
    (tmp_path / "db").write_bytes(pack(BARE))
    invoke("fetch", tmp_path / "db", FLAG, "--to", tmp_path / "new", "--data-dir", tmp_path)
    assert (tmp_path / "new").read_bytes() == SHOP


def test_objects_and_diff_look_into_a_bare_database(tmp_path):
    (tmp_path / "db").write_bytes(BARE)
    (tmp_path / "empty").write_bytes(snapshots.good({b"/other": b"1"}))
    flags = (FLAG, "-n", "shop", "-o", "json", "--data-dir", tmp_path, "--drill-dir", tmp_path)
    found = json.loads(invoke("objects", tmp_path / "db", *flags).stdout)["objects"]
    assert [row["name"] for row in found] == ["settings"]
    changes = json.loads(invoke("diff", tmp_path / "db", tmp_path / "empty", *flags).stdout)["changes"]
    assert [(row["change"], row["name"]) for row in changes] == [("removed", "settings")]


def test_undelete_takes_objects_from_a_bare_database(rig, tmp_path):
    gone = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "gone", "namespace": "default"}}
    content = snapshots.good({b"/registry/configmaps/default/gone": json.dumps(gone).encode()})
    (bare := tmp_path / "db").write_bytes(snapshots.without_trailer(content))
    config = write_config(tmp_path / "config.yaml", rig.settings(s3=False))
    flags = ("--from", bare, "--dry-run", "-c", config)
    assert "create" in invoke("undelete", "configmap/gone", "-n", "default", FLAG, *flags).stdout.split()


@pytest.mark.parametrize("command", ["restore", "fetch"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (snapshots.with_broken_pages(SHOP)[:-32], "fails the page check"),
        (BARE[:-4096], "fails the page check"),
        (BARE[:-100], "without a SHA-256 trailer"),
        (snapshots.flipped(SHOP, -1), "does not match its SHA-256 trailer"),
    ],
    ids=["broken pages", "cut at a page", "cut inside a page", "wrong trailer"],
)
def test_the_flag_lets_no_damage_pass_that_can_be_seen(tmp_path, command, content, words):
    (tmp_path / "db").write_bytes(content)
    done = invoke(command, tmp_path / "db", FLAG, "--to", tmp_path / "new", "--data-dir", tmp_path, code=1)
    assert words in done.stderr and not (tmp_path / "new").exists()


def test_the_flag_does_not_excuse_a_stored_copy_that_lost_its_trailer(site):
    older, name = site.plant(0, store="local"), site.plant(1, store="local")
    (path := site.snapshots / name).write_bytes(samples()[0][:-32])
    said = site.run("restore", path, FLAG, "--to", site.out / "new", code=1).stderr
    assert "do not match the SHA-256 in its sidecar" in said

    (site.snapshots.with_name(".metadata") / name).unlink()  # As k3s's own copies have no sidecar.
    site.run("restore", name, FLAG, "--to", site.out / "new", code=1)
    assert site.result("restore", "latest", FLAG, "--to", site.out / "new")["source"].endswith(older)


def test_the_flag_does_not_excuse_an_object_with_a_wrong_trailer(site):
    url = site.url(site.plant(0, flipped(samples()[0])))
    assert "does not match" in site.run("restore", url, FLAG, "--to", site.out / "new", code=1).stderr


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize(
    "pack",
    [gzip.compress, lambda data: zipped_together({"c.rkestate": b"{}", "backup/etcd": data})],
    ids=["gzip", "zip with a state file"],
)
def test_a_packed_snapshot_opens_as_the_plain_one_does(tmp_path, pack, encrypted):
    (tmp_path / "key").write_text(f"{KEY}\n")
    (plain := tmp_path / "plain").write_bytes(SHOP)
    content = pyrage.encrypt(pack(SHOP), [KEY.to_public()]) if encrypted else pack(SHOP)
    (packed := tmp_path / "packed").write_bytes(content)
    flags = ("--identity-file", tmp_path / "key", "--data-dir", tmp_path, "--drill-dir", tmp_path)

    for file in (plain, packed):
        invoke("restore", file, "--to", f"{file}.restored", "--bump-to", 1000, *flags)
    assert (tmp_path / "packed.restored").read_bytes() == (tmp_path / "plain.restored").read_bytes()
    assert "good" in invoke("verify", packed, "--depth", "pages", *flags).stdout.split()
    assert "configmaps" in invoke("objects", packed, *flags).stdout
