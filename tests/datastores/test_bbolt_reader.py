"""The bbolt reader reports any damage in a file, and never crashes on it."""

import random
import struct
import threading

import pytest

from coordinator.core.errors import DamagedError
from coordinator.datastores.bbolt import mvcc, pages
from coordinator.datastores.bbolt.check import check_database
from coordinator.datastores.bbolt.edits import prepare_for_restore
from coordinator.datastores.bbolt.writer import BoltWriter
from tests.support import snapshots

PAGE = 1024
GOOD = snapshots.good(page_size=PAGE, members=("a", "b"), token_hash="0123456789ab")


def test_the_summary_says_what_a_file_holds():
    summary = snapshots.summary(GOOD)
    assert (summary.revision, summary.keys, summary.etcd_version, summary.size) == (
        62,
        61,
        "3.4",
        len(GOOD) - 32,
    )
    assert [member.name for member in summary.members] == ["a", "b"]
    assert summary.token_hashes == ["0123456789ab"]


@pytest.mark.parametrize("seed", range(3))
def test_a_mutated_file_is_called_damaged_or_can_be_prepared_for_restore(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(400):
        data = bytearray(GOOD)
        for _ in range(rng.randint(1, 3)):
            # Mostly where the headers and element tables are.
            offset = rng.randrange(len(GOOD) // PAGE) * PAGE + rng.randrange(rng.choice([32, 128, PAGE]))
            patch = rng.choice(
                [rng.randbytes(1), b"\xff" * 8, bytes(8), struct.pack("<Q", rng.randrange(40))]
            )
            data[offset : offset + len(patch)] = patch
        try:
            before = snapshots.summary(data)
        except DamagedError as error:
            assert str(error).startswith("its database is damaged: ")
            refused += 1
            continue
        with snapshots.opened(data) as database:
            prepare_for_restore(database, before.revision + 10**9)
            after = snapshots.summary(snapshots.contents(database))
        assert (after.keys, after.revision) == (before.keys, before.revision + 10**9)
    assert 100 < refused < 400


def test_a_file_cut_anywhere_is_damaged():
    for size in [*range(0, len(GOOD) - 32, 97), len(GOOD) - 33]:
        with pytest.raises(DamagedError):
            snapshots.summary(GOOD[:size])


@pytest.mark.parametrize(
    ("fault", "words"), [("loop", "used twice"), ("outside", "refers to page"), ("swapped", "out of order")]
)
def test_a_broken_tree_is_named(fault, words):
    with snapshots.opened(GOOD) as database:
        root = database.bucket(b"key").root
        children = pages.branch_children(database.page(root, set()))
    (first, one), (second, two) = children[:2]
    targets = {"loop": (root, two), "outside": (10**9, two), "swapped": (two, one)}[fault]
    body = pages.encode_branch([(first, targets[0]), (second, targets[1]), *children[2:]])
    data, start = bytearray(GOOD), root * PAGE + pages.HEADER.size
    data[start : start + len(body)] = body
    with pytest.raises(DamagedError, match=words):
        snapshots.summary(data)


@pytest.mark.parametrize(
    ("bucket", "item", "words"),
    [
        (b"key", (mvcc.revision_key(99), b"\xff\xff", 0), "cannot be decoded"),
        (b"key", (mvcc.revision_key(99), snapshots.entry(98, b"k", b"v")[1], 0), "entry of another"),
        (b"key", (b"text", b"", 0), "no revision"),
        (b"meta", (b"finishedCompactRev", mvcc.revision_key(2**64 - 1), 0), "no revision"),
        (b"members", (b"ff", b"[]", 0), "member's entry"),
    ],
)
def test_valid_pages_with_nonsense_in_them_are_damaged(bucket, item, words):
    with snapshots.opened(GOOD) as database:
        writer = BoltWriter(database)
        writer.append(bucket, [item])
        writer.commit()
        data = snapshots.contents(database)
    with pytest.raises(DamagedError, match=words):
        snapshots.summary(data)


@pytest.mark.parametrize("header", [0, 1])
def test_one_broken_header_is_damage(header):
    with pytest.raises(DamagedError, match="two headers"):
        snapshots.summary(snapshots.flipped(GOOD, header * PAGE + 40))


def test_a_check_can_be_stopped():
    stop = threading.Event()
    stop.set()
    with snapshots.opened(GOOD) as database, pytest.raises(InterruptedError):
        check_database(database, stop)
