"""Copying, checking and editing kine's database, against a stand-in that writes the table as kine does."""

import asyncio
import contextlib
import errno
import hashlib
import os
import random
import shutil
import sqlite3
import threading
from pathlib import Path

import pytest

from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, DamagedError, PermanentError, TransientError
from coordinator.core.sqlite_files import side_files
from coordinator.datastores.bbolt import mvcc
from coordinator.datastores.sqlite import live, online_copy
from coordinator.datastores.sqlite.file import SqliteFile
from tests.support.sqlite import UID, KineTable, live_keys, query
from tests.support.waiting import wait_until

ROWS = "SELECT *, typeof(name), typeof(value) FROM kine ORDER BY id"


@pytest.fixture
def table(tmp_path):
    kine = KineTable(tmp_path / "db #1?" / "state.db")
    yield kine
    kine.close()


async def copy_of(path, target):
    datastore = live.SqliteDatastore(path, "n1")
    membership = await datastore.discover()
    source = await datastore.prepare(membership.members[0], membership)

    def write(stream):
        target.write_bytes(b"".join(stream))
        return stream.sha256

    digest = await datastore.read_snapshot(source, disk_at(target.parent), write, lambda _: None)
    assert digest == hashlib.sha256(target.read_bytes()).hexdigest()
    return target


def churn(table, chance, count):
    for _ in range(count):
        key = f"/registry/configmaps/default/{chance.randrange(12)}"
        deletes = key.encode() in live_keys(table.path) and chance.random() < 0.4
        revision = table.put(key, None if deletes else chance.randbytes(chance.randrange(600)))
    return revision


def between_pieces(monkeypatch, act):
    """Call `act` with each piece, after its read and before the next."""
    write = online_copy.Draft.write
    monkeypatch.setattr(online_copy, "PIECE_BYTES", 3000)
    monkeypatch.setattr(online_copy.Draft, "write", lambda draft, piece: (act(piece), write(draft, piece))[1])


@pytest.mark.parametrize("name_type", ["TEXT", "INTEGER"])
async def test_a_copy_has_every_row_of_the_write_ahead_log(tmp_path, name_type):
    table = KineTable(tmp_path / "db/state.db", name_type=name_type)
    churn(table, random.Random(1), 50)
    table.put(b"/registry/clusterroles/\xff\xfe", b"a name that is no UTF-8")
    table.connection.executescript(
        "CREATE TABLE 'a \"b\"' (note TEXT); INSERT INTO 'a \"b\"' VALUES ('kept')"
    )

    copy = await copy_of(table.path, tmp_path / "copy")

    others = ("SELECT * FROM sqlite_sequence", "SELECT *, typeof(note) FROM 'a \"b\"'")
    for statement in (ROWS, "SELECT name, sql FROM sqlite_master ORDER BY name", *others):
        assert query(copy, statement) == query(table.path, statement) != []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "db"]
    table.close()


@pytest.mark.parametrize("seed", range(6))
async def test_a_copy_is_one_state_of_the_table_despite_writes_and_compactions(
    table, tmp_path, monkeypatch, seed
):
    chance, states = random.Random(seed), []
    churn(table, chance, 80)

    def write_and_compact(piece):
        states.append(query(table.path, ROWS))  # Nothing has been written since the piece was read.
        revision = churn(table, chance, 2)
        if chance.random() < 0.3:
            table.compact(revision - 1)

    between_pieces(monkeypatch, write_and_compact)
    copy = await copy_of(table.path, tmp_path / "copy")

    assert len(states) > 1
    assert query(copy, ROWS) == states[-1]


async def test_the_last_piece_is_one_state_although_kine_commits_during_it(table, tmp_path, monkeypatch):
    chance, read_piece, states = random.Random(1), online_copy.read_piece, []
    churn(table, chance, 30)

    def commit(statement):
        if statement == "SELECT id FROM kine":
            states.append(query(table.path, ROWS))
            table.compact(churn(table, chance, 5) - 1)

    def read_during_commits(connection, last):
        connection.set_trace_callback(commit)
        return read_piece(connection, last)

    monkeypatch.setattr(online_copy, "read_piece", read_during_commits)
    assert [query(await copy_of(table.path, tmp_path / "copy"), ROWS)] == states
    assert query(table.path, ROWS) not in states


async def test_a_copy_keeps_no_checkpoint_waiting(table, tmp_path, monkeypatch):
    churn(table, random.Random(1), 60)
    table.connection.execute("PRAGMA busy_timeout = 0")
    was_blocked = []

    def checkpoint(_):
        table.put("/key", b"value")
        was_blocked.append(table.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])

    between_pieces(monkeypatch, checkpoint)
    await copy_of(table.path, tmp_path / "copy")

    assert len(was_blocked) > 5
    assert not any(was_blocked)


async def test_a_row_that_appears_among_copied_ones_fails_the_copy(table, tmp_path, monkeypatch):
    churn(table, random.Random(1), 30)
    table.connection.execute("DELETE FROM kine WHERE id = 3")
    fill = "INSERT OR IGNORE INTO kine VALUES (3, 'gap-3', 0, 1, 0, 0, 0, NULL, NULL)"
    between_pieces(monkeypatch, lambda _: table.connection.execute(fill))
    with pytest.raises(TransientError, match="rows appeared"):
        await copy_of(table.path, tmp_path / "copy")


def once_between_pieces(monkeypatch, act):
    waiting = [act]
    between_pieces(monkeypatch, lambda _: waiting and waiting.pop()())


def another_database(path, rows):
    other = KineTable(path)
    churn(other, random.Random(2), rows)
    return other


@pytest.mark.parametrize("rows", [3, 90])
@pytest.mark.parametrize("tool", ["sqlite3 .restore", "cp"])
async def test_a_database_that_is_overwritten_meanwhile_gives_no_copy(
    table, tmp_path, monkeypatch, tool, rows
):
    churn(table, random.Random(1), 60)
    table.close()
    other = another_database(tmp_path / "other/state.db", rows)

    def overwrite():
        if tool == "cp":
            other.close()
            for path in side_files(table.path):
                path.unlink()
            shutil.copyfile(other.path, table.path)
        else:
            with contextlib.closing(sqlite3.connect(table.path)) as target:
                other.connection.backup(target)
            other.close()

    once_between_pieces(monkeypatch, overwrite)
    with pytest.raises(TransientError, match="replaced during the copy"):
        await copy_of(table.path, tmp_path / "copy")


@pytest.mark.parametrize("event", ["vacuum", "move to etcd", "restore"])
async def test_a_vacuum_or_a_rename_meanwhile_does_no_harm(table, tmp_path, monkeypatch, event):
    table.compact(churn(table, random.Random(1), 300) - 30)
    expected, restored = query(table.path, ROWS), []

    def act():
        if event == "vacuum":
            table.connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
            return
        table.close()
        for path in (table.path, *(side_files(table.path) if event == "restore" else ())):
            path.rename(f"{path}.old")
        if event == "restore":
            restored.append(another_database(table.path, 5))

    once_between_pieces(monkeypatch, act)
    assert query(await copy_of(table.path, tmp_path / "copy"), ROWS) == expected
    for other in restored:  # Its write-ahead log has the old one's name, and must survive our close.
        assert len(query(other.path, ROWS)) == 7
        other.close()


@pytest.mark.parametrize(("uid", "rows"), [("another-cluster", 30), (UID, 3)])
async def test_a_copy_is_of_the_database_that_its_sidecar_describes(table, tmp_path, uid, rows):
    churn(table, random.Random(1), 10)
    datastore = live.SqliteDatastore(table.path, "n1")
    membership = await datastore.discover()
    source = await datastore.prepare(membership.members[0], membership)
    table.close()
    table.path.unlink()
    with contextlib.closing(KineTable(table.path, uid=uid)) as other:
        churn(other, random.Random(1), rows)
        with pytest.raises(TransientError, match="replaced during the copy"):
            await datastore.read_snapshot(source, disk_at(tmp_path), list, lambda _: None)


async def test_a_cancelled_copy_leaves_no_file_open_or_behind(table, tmp_path, monkeypatch):
    churn(table, random.Random(1), 60)
    (scratch := tmp_path / "scratch").mkdir()
    loop = asyncio.get_running_loop()
    once_between_pieces(monkeypatch, lambda: loop.call_soon_threadsafe(task.cancel))
    task = asyncio.create_task(copy_of(table.path, scratch / "copy"))
    with pytest.raises(asyncio.CancelledError):
        await task

    def open_files():
        return [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]

    await asyncio.to_thread(wait_until, lambda: not any(str(scratch) in path for path in open_files()))
    assert list(scratch.iterdir()) == []


async def test_a_damaged_index_costs_no_row_silently(table, tmp_path):
    redefine = (
        "PRAGMA writable_schema = ON; UPDATE sqlite_master SET sql = {} WHERE name = 'kine_id_deleted_index'"
    )
    table.connection.executescript("DROP INDEX kine_name_id_index; DROP INDEX kine_name_prev_revision_uindex")
    table.connection.executescript(redefine.format("sql || ' WHERE 0'") + "; PRAGMA writable_schema = RESET")
    table.put("/not-in-the-index", b"value")
    table.connection.executescript(redefine.format("replace(sql, ' WHERE 0', '')"))
    with pytest.raises(PermanentError, match="an index lacks rows"):
        await copy_of(table.path, tmp_path / "copy")


async def test_a_damaged_database_gives_no_copy(table, tmp_path):
    churn(table, random.Random(1), 200)
    table.close()
    [[page]] = query(table.path, "SELECT rootpage FROM sqlite_master WHERE name = 'kine'")
    with table.path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    with pytest.raises(PermanentError, match=r"malformed.*restore a good snapshot"):
        await copy_of(table.path, tmp_path / "copy")


async def test_a_wrong_path_is_not_taken_for_damage(table):
    for wrong in (table.path.parent, Path(f"{table.path}-wal")):
        with pytest.raises(CoordinatorError) as raised:
            await live.SqliteDatastore(wrong, "n1").discover()
        assert raised.value.remedy.startswith("check that sqlite-file names the database itself")


async def test_a_copy_leaves_the_disk_reserve_free(table, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "spare_bytes", lambda *_: 10)
    with pytest.raises(OSError, match="reserve") as raised:
        await copy_of(table.path, tmp_path / "copy")
    assert raised.value.errno == errno.ENOSPC


async def test_the_live_keys_are_read_at_one_revision(table, monkeypatch):
    monkeypatch.setattr("coordinator.datastores.sqlite.connection._KEYS_PER_PAGE", 2)
    chance = random.Random(1)
    churn(table, chance, 60)
    expected, found = live_keys(table.path), {}
    async with live.SqliteDatastore(table.path, "n1").connect() as connection:
        async for page in connection.entries():
            found |= {entry.key: entry.value for entry in page}
            churn(table, chance, 5)
        assert found == expected

        pages = connection.entries()
        await anext(pages)
        table.compact(churn(table, chance, 1))
        with pytest.raises(TransientError, match="compacted"):
            await anext(pages)


def test_the_check_summarises_what_kine_would_serve(table):
    table.put("/bootstrap/0123456789ab", b"encrypted")
    table.put("/bootstrap/old", b"encrypted")
    table.put("/bootstrap/old", None)
    table.put("gap-6", None)
    table.close()
    seen = []

    summary = SqliteFile(table.path).check(
        visit=lambda revision, key, *_: seen.append((revision, mvcc.is_deletion(key)))
    )

    assert (summary.datastore, summary.revision, summary.keys) == ("sqlite", 6, 2)
    assert (summary.cluster_uid, summary.token_hashes) == (UID, ["0123456789ab"])
    assert seen == [(2, False), (3, False), (4, False), (5, True)]


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ("ALTER TABLE kine RENAME TO other", "lacks kine's table"),
        ("ALTER TABLE kine RENAME TO other; CREATE VIEW kine AS SELECT * FROM other", "lacks kine's table"),
        ("ALTER TABLE kine DROP COLUMN old_value", "lacks the column old_value"),
        ("DELETE FROM kine", "is empty"),
        ("UPDATE kine SET value = 7 WHERE id = 2", "revision 2 cannot be decoded"),
        ("UPDATE kine SET name = NULL WHERE id = 2", "revision 2 cannot be decoded"),
        ("UPDATE kine SET prev_revision = 99 WHERE id = 1", "compacted up to revision 99"),
        (
            "PRAGMA writable_schema = ON; "
            "UPDATE sqlite_master SET sql = replace(sql, 'deleted)', 'value)') WHERE name LIKE '%deleted%'",
            "missing from index",
        ),
    ],
)
def test_the_check_finds_a_file_that_kine_could_not_serve(table, change, finding):
    table.connection.executescript(change)
    table.close()
    with pytest.raises(DamagedError, match=finding):
        SqliteFile(table.path).check()


def test_any_flipped_byte_passes_or_is_reported_as_damage(table):
    chance, found = random.Random(1), 0
    churn(table, chance, 40)
    table.close()
    intact = table.path.read_bytes()
    for _ in range(400):
        content = bytearray(intact)
        content[chance.randrange(16, len(content) if chance.random() < 0.7 else 4096)] ^= (
            1 << chance.randrange(8)
        )
        table.path.write_bytes(content)
        try:
            SqliteFile(table.path).check()
        except DamagedError:
            found += 1
    assert found


def test_the_check_can_be_stopped(table):
    table.close()
    (stop := threading.Event()).set()
    with pytest.raises(InterruptedError):
        SqliteFile(table.path).check(stop)


def test_a_bump_keeps_the_data_and_leaves_no_history(table):
    churn(table, random.Random(1), 80)
    table.close()
    file, keys = SqliteFile(table.path), live_keys(table.path)
    digest = file.digest()

    file.prepare_for_restore(10**14)

    assert (live_keys(table.path), file.digest()) == (keys, digest)
    assert file.check().revision == 10**14
    assert len(list(file.changes())) == len(keys)
    [[compacted]] = query(table.path, "SELECT prev_revision FROM kine WHERE name = 'compact_rev_key'")
    assert compacted == 10**14 - 1
    reopened = KineTable(table.path)
    assert reopened.put("/next", b"") == 10**14 + 1
    reopened.close()
    assert file.digest() != digest
