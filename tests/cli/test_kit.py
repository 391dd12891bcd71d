"""`kit ls` and `kit extract` on a machine that has only the bucket and the key."""

import asyncio
import json
import stat
import subprocess
from datetime import UTC, datetime

import pyrage
import pytest

from coordinator.core.names import token_hash
from coordinator.core.times import format_time_ms
from coordinator.repository.kits import archive_name
from coordinator.repository.storage import open_storage
from coordinator.rig import binaries
from tests.support.hosts import TOKEN
from tests.support.kits import CLUSTER_UID, collect, put, server_host, store_kit
from tests.support.restores import YESTERDAY, Site, invoke
from tests.support.services import loaded
from tests.support.versions import mark, set_versioning

TOKEN_FILE = "var/lib/rancher/k3s/server/token"
KEY = pyrage.x25519.Identity.generate()


class KitSite(Site):
    def __init__(self, minio, directory):
        super().__init__(minio, directory)
        self.host, self.key = server_host(directory / "host"), put(directory, "age.key", str(KEY))

    def plant_kit(self, second, node="n1", **facts):
        async def store():
            async with open_storage(
                loaded(self.settings | {"data-dir": self.home}), make_state=False
            ) as storage:
                time = datetime.fromtimestamp(YESTERDAY + second, UTC)
                return (await store_kit(storage.stores["s3"], kit, KEY.to_public(), time=time)).label

        kit = collect(self.host, node, **facts)
        return asyncio.run(store())

    def kit(self, command, *args, code=0):
        done = invoke("kit", command, "--config", self.config, "--log-level=debug", *args, code=code)
        assert TOKEN.rpartition(":")[2] not in done.output and "PRIVATE KEY" not in done.output
        return done

    def extract(self, *args, code=0):
        target = self.out / str(len(list(self.out.iterdir())))
        done = self.kit(
            "extract", *args, "--to", target, "--identity-file", self.key, "-o", "json", code=code
        )
        assert target.exists() == (code == 0)
        return done.stderr if code else json.loads(done.stdout) | {"log": done.stderr, "target": target}


@pytest.fixture
def site(minio, tmp_path):
    return KitSite(minio, tmp_path)


@pytest.mark.endurance
def test_kits_are_listed_without_a_key_and_the_one_that_fits_is_extracted(site):
    assert "there is no recovery kit in" in site.kit("ls").stderr
    assert "recovery-kit-to" in site.extract(code=1)
    first, of_n2 = site.plant_kit(0, distribution_version="v1.34.1+k3s1"), site.plant_kit(1, "n2")
    put(site.host, TOKEN_FILE, "rotated\n")
    (site.host / "etc/rancher/node/password").unlink()
    rotated = site.plant_kit(20)

    def snapshot(second, token, cluster=CLUSTER_UID):
        return site.plant(second, b"unread", cluster_uid=cluster, token_hash=token_hash(token))

    rows = [line.split(maxsplit=6) for line in site.kit("ls").stdout.splitlines()[1:]]
    assert [row[:2] + row[3:] for row in rows] == [
        [first, "n1", "k3s", "v1.34.1+k3s1", "s3", "-"],
        [of_n2, "n2", "k3s", "-", "s3", "-"],
        [rotated, "n1", "k3s", "-", "s3", "/etc/rancher/node/password (it does not exist)"],
    ]
    listed = json.loads(site.kit("ls", "--store", "s3", "-o", "json").stdout)["kits"][0]
    assert (listed["token_hash"], listed["copies"][0]["store"]) == (token_hash(TOKEN), "s3")

    old = site.extract(snapshot(10, TOKEN))
    assert (old["name"], (old["target"] / TOKEN_FILE).with_name("node-token").read_text()) == (
        first,
        f"{TOKEN}\n",
    )
    assert "--node chooses among: n1, n2" in old["log"] and "if a key is lacking" not in old["log"]
    assert f"if a key is lacking, extract {rotated}" in site.extract(site.plant(11, b"no token"))["log"]
    assert site.extract(snapshot(19, "rotated"))["name"] == rotated
    assert site.extract(snapshot(30, TOKEN), "--node", "N2")["name"] == of_n2
    assert site.extract("--node-name", "n2")["name"] == site.extract(of_n2)["name"] == of_n2
    newest = site.extract()
    assert newest["name"] == rotated and "the kit lacks /etc/rancher/node/password" in newest["log"]

    assert "has the cluster and the token" in site.extract(snapshot(40, TOKEN, "another"), code=1)
    assert "give --node one of: n1, n2" in site.extract("--node", "n3", code=1)
    assert "there is no recovery kit n1-1-0123abcd" in site.extract("n1-1-0123abcd", code=1)
    assert "leave --node out" in site.extract(first, "--node", "n2", code=2)
    assert "has no sidecar" in site.extract(site.key, code=2)
    assert "--identity-file" in site.kit("extract", "--to", site.out / "no-key", code=2).stderr
    assert "is not empty" in site.kit("extract", "--to", old["target"], code=2).stderr
    assert not site.home.exists()

    site.configure(etcd_s3_secret_key="a wrong one")
    assert "there is no recovery kit" not in site.kit("ls", code=1).stderr + site.extract(code=1)


def test_an_overwritten_kit_is_marked_and_opens_as_of_an_earlier_time(site, minio):
    set_versioning(minio, site.bucket)
    older, newer = site.plant_kit(0), site.plant_kit(1)
    site.plant(2, b"unread")
    intact = format_time_ms(mark())
    site.write(f".metadata/{archive_name(newer)}", b"overwritten")

    assert (
        "s3(damaged)" in site.kit("ls").stdout and "damaged" not in site.kit("ls", "--as-of", intact).stdout
    )
    assert f"using an older kit instead: {older}" in site.extract("latest")["log"]
    assert "--as-of" in site.extract(newer, code=1)
    assert site.extract("--as-of", intact)["name"] == newer
    assert f"these folders do: s3://{site.bucket}/f" in site.kit("ls", "--etcd-s3-folder", "typo").stderr


def test_a_kit_opens_with_age_and_tar(site, minio):
    site.plant_kit(0)
    [key] = (key for key in minio.keys(site.bucket) if key.endswith(".tar.age"))
    command = [binaries.find("age"), "--decrypt", "--identity", site.key]
    archive = subprocess.run(
        command, input=minio.read(site.bucket, key), capture_output=True, check=True
    ).stdout
    done = subprocess.run(["tar", "x"], input=archive, cwd=site.out, capture_output=True, check=True)

    assert done.stderr == b"" and json.loads((site.out / "kit.json").read_text())["kind"] == "k3s"
    assert (site.out / "files" / TOKEN_FILE).read_text() == f"{TOKEN}\n"
    modes = [stat.S_IMODE((site.out / path).stat().st_mode) for path in ("files", f"files/{TOKEN_FILE}")]
    assert modes == [0o700, 0o600]
