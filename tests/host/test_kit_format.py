"""The archive of a recovery kit, also a forged one, and its extraction."""

import io
import json
import os
import stat
import tarfile

import pytest

from coordinator.core.errors import DamagedError, PermanentError, UnsupportedFormatError, UsageError
from coordinator.host.kit import MAX_ARCHIVE_BYTES, MAX_ENTRIES, Kit, KitEntry, KitManifest, pack, unpack
from coordinator.host.kit_extraction import extract

MANIFEST = KitManifest(kind="k3s", node="n1")
FILE = KitEntry("file", 0o640, content=b"a secret")


def link_to(target):
    return KitEntry("link", 0o777, target=target)


def forged(*members, **manifest):
    """Return an archive with a manifest and these members, each a name and attributes of its header."""
    archive, content = io.BytesIO(), json.dumps(MANIFEST.model_dump() | manifest).encode()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, attributes in (("kit.json", {"size": len(content)}), *members):
            info = tarfile.TarInfo(name)
            for key, value in attributes.items():
                setattr(info, key, value)
            tar.addfile(info, io.BytesIO(content))
    return archive.getvalue()


LINK = {"type": tarfile.SYMTYPE, "linkname": "/etc"}
SPARSE = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(1 << 20)}
BAD_ARCHIVES = {
    "empty": lambda: b"",
    "junk": lambda: b"a secret" * 1000,
    "cut short": lambda: pack(Kit(MANIFEST, {"/a": KitEntry("file", 0, content=bytes(9000))}))[:5000],
    "too large": lambda: forged().ljust(MAX_ARCHIVE_BYTES + 1, b"\0"),
    "too many": lambda: forged(*[("files", {"type": tarfile.DIRTYPE})] * (MAX_ENTRIES + 2)),
    "parent": lambda: forged(("files/../../a", {})),
    "absolute": lambda: forged(("/etc/a", {})),
    "beside": lambda: forged(("filesa", {})),
    "two slashes": lambda: forged(("files//a", {})),
    "control character": lambda: forged(("files/a\x1b", {})),
    "repeated": lambda: forged(("files/a", LINK), ("files/a", {})),
    "below a link": lambda: forged(("files/a/b/c", {}), ("files/a", LINK)),
    "hard link": lambda: forged(("files/a", {"type": tarfile.LNKTYPE, "linkname": "kit.json"})),
    "device": lambda: forged(("files/a", {"type": tarfile.CHRTYPE})),
    "sparse": lambda: forged(("files/a", {"pax_headers": SPARSE})),
    "owner": lambda: forged(("files/a", {"uid": 1 << 40})),
    "bad manifest": lambda: forged(kind="a secret"),
    "bad role": lambda: forged(paths={"server-data": "/a/../.."}),
}


@pytest.mark.parametrize("name", BAD_ARCHIVES)
def test_a_bad_archive_is_refused(name):
    with pytest.raises(DamagedError) as caught:
        unpack(BAD_ARCHIVES[name]())
    assert "secret" not in str(caught.value) and caught.value.__cause__ is None


def test_a_later_format_is_named_and_additions_to_this_one_are_passed_over():
    with pytest.raises(UnsupportedFormatError, match=r"format 2.*a later one"):
        unpack(forged(version=2, kind="another"))
    kit = unpack(forged(("files/a", {"mode": 0o6755}), paths={"token": "/a", "new-role": "/b"}, new_key=1))
    assert (kit.manifest.paths, kit.entries["/a"].mode) == ({"token": "/a"}, 0o755)


def test_reading_follows_links_inside_the_kit():
    kit = Kit(MANIFEST, {"/a/f": FILE, "/a/b": link_to("../c"), "/c": link_to("/a/f"), "/d": link_to("d")})
    assert [kit.read(path) for path in ("/a/b", "/d", "/a", "/e")] == [FILE.content, None, None, None]
    assert "a secret" not in repr(kit)


def test_extraction_keeps_modes_and_no_link_leads_out(tmp_path):
    owner = (12, 34) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    entries = {
        "/etc": KitEntry("directory", 0o751, *owner),
        "/etc/a/file": KitEntry("file", 0o440, *owner, b"a secret"),
        "/etc/a/absolute": link_to("/etc/a/file"),
        "/etc/climbing": link_to("../../../../outside"),
        "/etc/top": link_to("/"),
        "/etc/chained": link_to("top/../outside"),
    }
    (target := tmp_path / "target").mkdir(0o777)
    extract(unpack(pack(Kit(MANIFEST, entries))), target)

    statuses = [(target / path).stat() for path in ("", "etc", "etc/a/file")]
    assert [stat.S_IMODE(status.st_mode) for status in statuses] == [0o700, 0o751, 0o440]
    assert [(status.st_uid, status.st_gid) for status in statuses[1:]] == [owner, owner]
    assert (target / "etc/a/absolute").read_bytes() == b"a secret"
    links = [target / path[1:] for path, entry in entries.items() if entry.type == "link"]
    assert all(path.is_symlink() and path.resolve().is_relative_to(target) for path in links)
    assert json.loads((target / "kit.json").read_text())["node"] == "n1" and os.listdir(tmp_path) == [
        "target"
    ]


def test_extraction_replaces_nothing_and_leaves_nothing_after_a_failure(tmp_path):
    kit = Kit(MANIFEST, {"/a": FILE})
    (tmp_path / "a").write_text("mine")
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    for name, cause in {
        "": "not empty",
        "a": "not a directory",
        "link": "not a directory",
        "b/c": "create it",
    }.items():
        with pytest.raises(UsageError, match=cause):
            extract(kit, tmp_path / name)
    for name in ("new", "empty"):
        with pytest.raises(PermanentError, match="name too long"):
            extract(Kit(MANIFEST, {"/a": FILE, "/d/a": FILE, "/d/" + "x" * 300: FILE}), tmp_path / name)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "empty", "link"]
    assert (tmp_path / "a").read_text() == "mine"
