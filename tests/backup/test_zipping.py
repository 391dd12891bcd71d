"""The zip files that a save writes can be opened by other readers."""

import random
import zipfile
from datetime import UTC, datetime

import pytest

from coordinator.backup.zipping import zipped
from coordinator.restore.decompression import Unzipper

NAME = "é-n1-1729894289"
NOISE = random.Random(1).randbytes(1 << 20)


@pytest.mark.parametrize("batches", [[b"x"], [NOISE, b"", bytes(1 << 20)] * 3], ids=["tiny", "many chunks"])
@pytest.mark.parametrize(("year", "stated"), [(2024, 2024), (1970, 1980), (2040, 2040)])
def test_zipfile_and_our_reader_open_the_zip(batches, year, stated, tmp_path):
    file, content = tmp_path / "copy.zip", b"".join(batches)
    file.write_bytes(b"".join(zipped(batches, NAME, datetime(year, 10, 25, 22, 11, 28, tzinfo=UTC))))
    with zipfile.ZipFile(file) as archive:
        (entry,) = archive.infolist()
        assert archive.read(NAME) == content
    assert (entry.date_time, entry.external_attr >> 16) == ((stated, 10, 25, 22, 11, 28), 0o100600)

    pieces = []
    unzipper = Unzipper(pieces.append)
    unzipper.write(file.read_bytes())
    unzipper.finish()
    assert b"".join(pieces) == content
