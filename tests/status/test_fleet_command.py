"""`status --fleet` against a real MinIO, with a read-only key and copies that real saves wrote."""

import json
from datetime import timedelta
from pathlib import Path

import pytest

from coordinator.core.cron import parse_schedule
from coordinator.core.times import now
from coordinator.rig.instance import Instance
from coordinator.status.fleet.setup import setup_of
from coordinator.status.fleet.survey import fleet_status
from tests.support.machines import age_key
from tests.support.services import ask, coordinator_with, loaded, run, save, serving, unscheduled
from tests.support.stores import make_s3 as make_s3
from tests.support.versions import mark
from tests.support.waiting import async_wait_until

POLICY = (Path(__file__).parents[2] / "deploy" / "s3-policy-read.json").read_text()
ODD = "eu/prod ü+%41&"


def read_only(minio, bucket, *more):
    policy = json.loads(POLICY.replace("BUCKET/FOLDER", "BUCKET").replace("BUCKET", bucket))
    policy["Statement"] += more
    return minio.settings(bucket) | minio.keys_with_policy(policy)


@pytest.mark.endurance
async def test_a_read_only_key_shows_what_real_saves_wrote(etcd, minio, s3_proxy, tmp_path):
    bucket = minio.create_bucket()
    _, public = age_key(tmp_path / "key")

    def settings(folder, **more):
        return unscheduled(etcd, tmp_path / folder[:2]) | minio.settings(bucket, folder) | more

    for folder, more in ((ODD, {}), ("hidden", {}), ("sealed", {"encrypt-to": public})):
        async with coordinator_with(settings(folder, **more)) as coordinator:
            await save(coordinator)
    service = {"cluster-name": "Shop", "etcd-snapshot-schedule-cron": "0 0 1 1 *", "journal": True}
    async with serving(settings("shop", **service), serving=True) as coordinator:

        async def has_journal():
            status = await coordinator.status.current()
            return status.journal.windows and not status.running_rounds

        await save(coordinator)
        await async_wait_until(has_journal, "a journal that can be restored")
        newest = max(copy.created for copy in await coordinator.storage.s3.list())
    minio.client.put_object(Bucket=bucket, Key="photos/cat.jpg", Body=b"cat")

    denial = {"Effect": "Deny", "Action": ["s3:GetObject"], "Resource": [f"arn:aws:s3:::{bucket}/hidden/*"]}
    keys = read_only(minio, bucket, denial) | {"etcd-s3-endpoint": s3_proxy.url}
    laptop = Instance(tmp_path / "laptop", keys | {"data-dir": tmp_path / "none"})
    rows = {row["folder"]: row for row in ask(laptop, "status", "--fleet", code=1)["clusters"]}
    requests = list(s3_proxy.requests)

    assert list(rows) == [ODD, "hidden", "sealed", "shop"]
    assert [rows[folder]["verdict"] for folder in list(rows)[:3]] == ["protected", "unknown", "at-risk"]
    assert rows["hidden"]["error"] and public in rows["sealed"]["reasons"][0]["text"]
    shop = rows["shop"]
    assert (shop["name"], shop["due_by"], shop["journal"]) == ("Shop", "schedule", "on")
    assert shop["newest_good"] == f"{newest:%FT%TZ}" and shop["etcd_version"].startswith("3.")
    assert shop["journal_lag_seconds"] is not None and not shop["overdue"]
    assert {request.method for request in requests} == {"GET"} and len(requests) < 40
    assert all("/.metadata/" in request.path for request in requests if "prefix" not in request.query)
    assert not (tmp_path / "none").exists()

    assert "1 protected" in run(laptop, "status", "--fleet", "--etcd-s3-folder", "eu").stdout
    assert "at-risk" in run(laptop, "status", "--fleet", "--etcd-s3-folder", "sealed", code=3).stdout
    late = await fleet_status(loaded(keys | {"etcd-s3-folder": "eu"}), timedelta(microseconds=1))
    assert [row.due_by for row in late.clusters] == ["max-age"]


@pytest.mark.parametrize("attack", ["wiped", "overwritten"])
async def test_new_rounds_do_not_hide_an_attack_on_a_versioned_bucket(etcd, minio, tmp_path, attack):
    bucket = minio.create_bucket(versioned=True)
    reader = loaded(read_only(minio, bucket))
    async with coordinator_with(unscheduled(etcd, tmp_path) | minio.settings(bucket, "a")) as coordinator:
        await save(coordinator, name="old")
        await save(coordinator, name="removed", nodes=["n1"])
        [removed] = [one.name for one in await coordinator.storage.s3.list() if "removed" in one.name]
        await coordinator.retention.delete(removed)
        assert (await fleet_status(reader)).verdict == "protected"
        mark()
        for key in minio.keys(bucket, "a/old-"):
            if attack == "wiped":
                minio.client.delete_object(Bucket=bucket, Key=key)
            else:
                minio.client.put_object(Bucket=bucket, Key=key, Body=b"ransom")
        mark()
        await save(coordinator, name="then")
    [row] = (await fleet_status(reader)).clusters
    assert row.verdict == "at-risk" and "only old versions" in row.reasons[0].text


async def test_minio_lists_a_page_after_a_name(minio, make_s3):
    bucket = minio.create_bucket()
    for key in ("j.1", "j.2", "k +", "sub/x"):
        minio.client.put_object(Bucket=bucket, Key=f"{ODD}/.metadata/{key}", Body=b"x")
    backend = make_s3(minio, bucket).backend
    page = await backend.page(f"{ODD}/.metadata/", after="j.~")
    assert (list(page.objects), page.folders, page.token) == (["k +"], ["sub"], None)
    assert list((await backend.page(f"{ODD}/.metadata/j.", after="1")).objects) == ["2"]


@pytest.mark.parametrize(
    ("args", "code", "text"),
    [
        (["--fleet"], 1, "No cluster saves to"),
        (["--fleet", "--etcd-s3-bucket", "absent"], 1, "absent"),
        (["--fleet", "--etcd-s3=false"], 2, "set etcd-s3-bucket"),
        (["--fleet", "--max-age", "soon"], 2, "--max-age: 'soon' is not a duration"),
        (["--max-age", "1h"], 2, "add --fleet"),
    ],
)
def test_an_empty_bucket_and_bad_input_are_explained(minio, tmp_path, args, code, text):
    laptop = Instance(tmp_path, minio.settings(minio.create_bucket()) | {"data-dir": tmp_path})
    done = run(laptop, "status", *args, code=code)
    assert text in done.stdout + done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "text", ["0 9 * * *", "TZ=Local 0 9 * * *", "CRON_TZ=Europe/Berlin @daily", "@every 6h"]
)
def test_the_noted_schedule_means_the_same_in_any_time_zone(monkeypatch, text):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    settings = loaded({"etcd-snapshot-schedule-cron": text})
    time, noted = now(), setup_of(settings, serving=True).schedule
    assert noted.startswith(("TZ=Asia/Tokyo ", "TZ=Europe/Berlin "))
    assert parse_schedule(noted).latest_until(time) == settings.schedule.latest_until(time)
    assert not setup_of(settings, serving=False).schedule
