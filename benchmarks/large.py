"""python -m benchmarks.large: save, verify, restore and rescue a database beyond the limits of 2 and 4 GiB.

It checks and does not time. It needs about 30 GB in $TMPDIR.
"""

import hashlib
import json
import random
import tempfile
import zipfile
from pathlib import Path

from aetcd import rpc

from benchmarks.data import check_snapshot
from benchmarks.measure import InvalidRunError, say
from coordinator.rig import binaries
from coordinator.rig.etcd import LoopbackEtcd
from coordinator.rig.instance import Instance
from coordinator.rig.s3 import Minio

QUOTA = 7_000_000_000
VALUES = 4200  # Of 1 MiB each.


def expect(holds: bool, what: str) -> None:
    if not holds:
        raise InvalidRunError(f"not true: {what}")
    say(f"ok: {what}")


def fingerprint(directory: Path) -> dict[Path, bytes]:
    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return {path: digest(path) for path in directory.rglob("*") if path.is_file()}


def main(directory: Path) -> None:
    quota = f"--quota-backend-bytes={QUOTA}"
    with (
        Minio.on_loopback(directory / "minio") as minio,
        LoopbackEtcd(
            directory / "etcd", size=1, tls=False, extra_args=[quota, "--snapshot-count=200"]
        ) as etcd,
    ):
        settings = {
            **etcd.settings(),
            **minio.settings(minio.create_bucket()),
            "etcd-snapshot-dir": directory / "snapshots",
            "etcd-snapshot-compress": True,
            "etcd-binary": binaries.find("etcd"),
            "etcd-arg": [quota],
        }
        instance = Instance(directory / "instance", settings)

        def run(*args: str | Path) -> dict:
            done = instance.run(*args, "-o", "json", timeout=3600)
            expect(
                done.returncode == 0, f"{args[0]} succeeds" + (f": {done.stderr}" if done.returncode else "")
            )
            return json.loads(done.stdout)

        rng = random.Random(1)
        with etcd.channel() as channel:
            for number in range(VALUES):
                request = rpc.PutRequest(key=b"/large/%d" % number, value=rng.randbytes(8192) * 128)
                rpc.KVStub(channel).Put(request, timeout=300)
        local, s3 = run("save")["snapshots"]
        with zipfile.ZipFile(directory / "snapshots" / local["name"]) as archive:
            size = archive.infolist()[0].file_size
        expect(size > 4 << 30, f"the zip holds {size} bytes")
        etcd.stop()

        (finding,) = run("verify", s3["location"], "--depth", "boot")["copies"]
        expect(finding["summary"]["keys"] == VALUES, "the S3 copy boots with every key")
        expect(finding["quota_backend_bytes"] == QUOTA, "that etcd reports the given quota")
        run("restore", s3["location"], "--to", directory / "restored.db")
        check_snapshot(directory / "restored.db", 4 << 30)
        (directory / "restored.db").unlink()

        data = etcd.members[0].data_dir
        before = fingerprint(data)
        rescued = run("rescue", "--from-data-dir", data, "--to", directory / "rescued.db")
        expect(rescued["snapshot"]["keys"] == VALUES, "the rescued snapshot has every key")
        expect(rescued["quota_backend_bytes"] == QUOTA, "that etcd reports the given quota")
        expect("etcd-tmp" in Path(rescued["defragmented"]).parts, "the defragmented path is under etcd-tmp")
        expect(fingerprint(data) == before, "the source is unchanged")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="coordinator-large-") as scratch:
        main(Path(scratch))
