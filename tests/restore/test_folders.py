"""An empty folder's error names the folders that do hold snapshots."""

import json

import pytest

from coordinator.restore import folders
from coordinator.restore.folders import other_folders
from tests.support.cloud_sites import cloud_store
from tests.support.fault_proxy import FaultProxy
from tests.support.other_sites import directory_store
from tests.support.restores import invoke

OLD, NEW = "etcd-snapshot-n1-1700000000", "etcd-snapshot-n1-1700000060.zip"


def fill(site, *keys):
    for key in keys:
        site.minio.client.put_object(Bucket=site.bucket, Key=key, Body=b"x")


def test_each_command_names_the_folders_with_snapshots(site):
    fill(
        site, f"prod/{OLD}", f"prod/{NEW}", f"team a/é+/k3s/{OLD}", "photos/cat.jpg", f"prod/.metadata/{OLD}"
    )
    top = f"s3://{site.bucket}"
    expected = (
        f"these folders do: {top}/prod/ (2, the newest of 2023-11-14T22:14:20Z), "
        f"{top}/team a/é+/k3s/ (1, the newest of 2023-11-14T22:13:20Z) "
        "(give one in etcd-s3-bucket and etcd-s3-folder)"
    )
    out = ("--to", site.out / "file")

    for line in (["verify", "latest"], ["fetch", OLD, *out], ["restore", *out], ["recover", "plan", *out]):
        assert expected in invoke(*line, "--config", site.config, code=1).stderr
    assert expected in site.run("restore", "--at-time", "now", *out, "--etcd-s3-folder=", code=2).stderr
    assert expected in invoke("kit", "ls", "--config", site.config).stderr
    listed = site.run("ls", "-o", "json")
    assert expected in listed.stderr
    assert json.loads(listed.stdout)["items"] == []

    # A folder that has snapshots is the right one, even if a name is not in it.
    assert (
        "folders" not in site.run("fetch", "absent-1700000000", *out, "--etcd-s3-folder=prod", code=1).stderr
    )


def test_search_is_bounded_and_passes_over_what_the_key_may_not_list(site, minio, monkeypatch):
    monkeypatch.setattr(folders, "MOST_LISTED", 16)
    fill(site, *(f"team/a{number:02}/{OLD}" for number in range(20)), f"team/z-etcd/{NEW}", f"secret/{NEW}")
    with FaultProxy(minio.url) as proxy:
        proxy.answer(
            403, "AccessDenied", lambda request: not request.query.get("prefix", "team/").startswith("team/")
        )
        flags = ("--etcd-s3-endpoint", proxy.url, "--etcd-s3-folder", "team/typo")
        error = site.run("verify", "latest", *flags, code=1).stderr
        prefixes = {request.query.get("prefix", "") for request in proxy.requests}

    assert f"these folders do: s3://{site.bucket}/team/z-etcd/ (1," in error
    assert "and 3 more; not every folder was searched" in error
    assert "secret" not in error
    assert len({prefix for prefix in prefixes if ".metadata" not in prefix}) == 16


async def test_directory_is_searched_only_below_itself(tmp_path):
    for path in (f"share/prod/{OLD}", f"beside/{OLD}"):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_bytes(b"x")
    (tmp_path / "share/link").symlink_to(tmp_path / "beside")

    found = await other_folders({"nfs": directory_store(tmp_path / "share")})

    assert f"do: file://{tmp_path}/share/prod/ (1, the newest of 2023-11-14T22:13:20Z) (give one" in found


@pytest.mark.providers
async def test_azure_and_gcs_folders_are_found(emulator):
    bucket = emulator.create_bucket()
    for key in (f"a/b/{OLD}", NEW):
        emulator.write(bucket, key, b"x")
    store = cloud_store(emulator.destination(bucket))

    found = await other_folders({store.name: store})

    assert f"{store.backend.location('a/b/')} (1," in found
    assert f"{store.backend.location('')} (1," in found
