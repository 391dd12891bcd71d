"""Restoring a zipped copy from S3 to a file, against download, unzip and etcd's `snapshot status` in turn."""

import json
import shutil
import sys
from pathlib import Path

from benchmarks.data import check_snapshot, grow_to
from benchmarks.measure import MB, Case, InvalidRunError, Options, interleaved
from benchmarks.report import Figure, Report, times_table
from coordinator.rig import binaries, process
from coordinator.rig.etcd import LoopbackEtcd
from coordinator.rig.instance import Instance
from coordinator.rig.s3 import Minio

# What `aws s3 cp` does, without its slower start.
DOWNLOAD = """
import sys, boto3
from botocore.config import Config
config = Config(s3={"addressing_style": "path"}, proxies={})
boto3.client("s3", "us-east-1", endpoint_url=sys.argv[1], config=config).download_file(*sys.argv[2:])
"""


def status(file: Path) -> dict[str, int]:
    return json.loads(process.run([binaries.restore_tool(), "snapshot", "status", file, "-w", "json"]).stdout)


def run(options: Options, directory: Path) -> Report:
    unzip = ["unzip", "-q"] if shutil.which("unzip") else [sys.executable, "-m", "zipfile", "-e"]
    with Minio.on_loopback(directory / "minio") as minio:
        bucket = minio.create_bucket()
        settings = {**minio.settings(bucket), "etcd-snapshot-dir": directory / "node" / "snapshots"}
        with LoopbackEtcd(directory / "etcd", size=1) as etcd:
            size = grow_to(etcd, options.megabytes)
            saver = Instance(
                directory / "saver", settings | etcd.settings() | {"etcd-snapshot-compress": True}
            )
            name = json.loads(saver.run("save", "-o", "json").stdout)["snapshots"][0]["name"]
        shutil.rmtree(directory / "node")  # Only the bucket is left.
        restorer, work = Instance(directory / "restorer", settings), directory / "work"
        work.mkdir()
        saved: dict[str, int] = {}

        def in_turn() -> Path:
            keys = {"AWS_ACCESS_KEY_ID": minio.access_key, "AWS_SECRET_ACCESS_KEY": minio.secret_key}
            process.run([sys.executable, "-c", DOWNLOAD, minio.url, bucket, name, work / name], env=keys)
            process.run([*unzip, work / name, *(["-d"] if unzip[0] == "unzip" else []), work])
            saved.update(status(file := work / name.removesuffix(".zip")))
            return file

        def restore() -> Path:
            done = restorer.run("restore", name, "--to", work / "restored.db")
            if done.returncode:
                raise InvalidRunError(f"the restore failed: {done.stderr}")
            return work / "restored.db"

        def check(file: Path) -> None:
            check_snapshot(file, size)
            if file.name == "restored.db" and status(file)["revision"] <= saved["revision"] + 10**9:
                raise InvalidRunError("the restored file's revision was not bumped")
            for made in work.iterdir():
                made.unlink()

        cases = [Case("Download, unzip, status", in_turn, check), Case("coordinator restore", restore, check)]
        timings = interleaved(cases, options.runs)
    baseline, ours = (timings[case.name].median for case in cases)
    return Report(
        f"a database of {size / MB:.0f} MB, medians of {options.runs} interleaved runs",
        [times_table(timings)],
        [Figure("Restore: time against download, unzip, status", ours / baseline, at_most=1)],
    )
