"""A snapshot stream is checked against its SHA-256 trailer, however it is cut into messages."""

import hashlib
import random

import pytest

from coordinator.core.errors import DamagedError
from coordinator.datastores.etcd.stream import CheckedStream

DATABASE = random.Random(1).randbytes(3 << 20)
SNAPSHOT = DATABASE + hashlib.sha256(DATABASE).digest()


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@pytest.mark.parametrize("size", [32 << 10, 1 << 20, (1 << 20) + 5, 4 << 20, 31])
def test_a_whole_stream_passes_however_it_is_cut(size):
    stream = CheckedStream(pieces(SNAPSHOT, size))
    assert b"".join(stream) == SNAPSHOT
    assert stream.sha256 == hashlib.sha256(SNAPSHOT).hexdigest()


@pytest.mark.parametrize(
    "damaged",
    [b"", DATABASE, SNAPSHOT[:-1], SNAPSHOT[4096:], b"\1" + SNAPSHOT[1:], hashlib.sha256().digest()],
    ids=["empty", "no trailer", "cut short", "page lost", "byte changed", "trailer alone"],
)
def test_a_damaged_stream_raises(damaged):
    with pytest.raises(DamagedError, match="trailer"):
        list(CheckedStream(pieces(damaged, 32 << 10)))
