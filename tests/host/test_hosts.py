"""Commands with no flags, on trees laid out like a server's, over the rig."""

import asyncio
import base64
import json
import shutil
import time

import pytest
import yaml

from coordinator.api.in_process import open_coordinator
from coordinator.app.cluster_settings import complete
from coordinator.config.settings import load
from coordinator.core.errors import PermanentError
from coordinator.core.names import token_hash
from coordinator.core.timeouts import Timeouts
from coordinator.kube.api import open_api
from coordinator.kube.errors import ApiUnreachableError
from tests.support.catalog import ready_records
from tests.support.hosts import TOKEN, Host, write
from tests.support.restores import invoke
from tests.support.services import coordinator_with, save
from tests.support.waiting import wait_until

SYSTEM = "/api/v1/namespaces/kube-system"


@pytest.fixture
def node_args(rig):
    def annotate(text):
        rig.kube.call("PATCH", "/api/v1/nodes/n1", {"metadata": {"annotations": {"k3s.io/node-args": text}}})

    yield lambda *arguments: annotate(json.dumps(arguments))
    annotate(None)


@pytest.fixture
def put_secret(rig):
    def put(values):
        rig.kube.call("DELETE", f"{SYSTEM}/secrets/s3")
        data = {key: str(value) for key, value in values.items()}
        rig.kube.call("POST", f"{SYSTEM}/secrets", {"metadata": {"name": "s3"}, "stringData": data})

    yield put
    rig.kube.call("DELETE", f"{SYSTEM}/secrets/s3")
    rig.kube.call("DELETE", f"{SYSTEM}/configmaps/s3-ca")


def cut_off_api_server(rig, host):
    rig.kube.write_kubeconfig(
        host.server / "cred/admin.kubeconfig", url=f"https://{rig.subnet.host(100)}:{rig.subnet.port()}"
    )


def in_bucket(rig, folder):
    return {
        key.rpartition("/")[2] for key in rig.minio.keys(rig.bucket, f"{folder}/") if ".metadata" not in key
    }


@pytest.mark.parametrize("kind", ["k3s", "rke2"])
@pytest.mark.endurance
def test_save_needs_no_flags_and_serve_spares_the_servers_snapshots(rig, root, kind):
    host = Host(root, kind, root / "data").join(rig)
    write(host.config, {"data-dir": str(host.data), "etcd-snapshot-retention": 1, "cni": ["x"]})
    host.drop_in("50-rancher.yaml", json.dumps(rig.minio.settings(rig.bucket, "prod")))
    invoke("save")
    names = {path.name for path in host.snapshots.iterdir()}
    assert sorted(name.split("-")[2] for name in names) == ["n1", "n2", "n3"]
    assert in_bucket(rig, "prod") == names
    records = ready_records(rig)
    assert {record["spec"]["location"] for record in records} == {
        f"{place}/{name}"
        for name in names
        for place in (f"file://{host.snapshots}", f"s3://{rig.bucket}/prod")
    }
    hashes = {r["metadata"]["annotations"][f"etcd.{kind}.cattle.io/snapshot-token-hash"] for r in records}
    assert (hashes, len(rig.kube.config_map(kind))) == ({token_hash(TOKEN)}, 6)

    theirs = {f"etcd-snapshot-n1-{int(time.time()) - hours * 3600}" for hours in (1, 2, 3)}
    for name in theirs:
        shutil.copy(host.snapshots / min(names), host.snapshots / name)
        rig.minio.client.put_object(Bucket=rig.bucket, Key=f"prod/{name}", Body=b"made by the server")
    host.drop_in("60.yaml", {"etcd-snapshot-schedule-cron": "@every 1s"})
    service = rig.instance()
    service.settings = {key: service.settings[key] for key in ("api-listen", "api-token")}
    service.env[f"{kind.upper()}_CONFIG_FILE"] = str(host.config)
    service.start()

    def stores():
        return {path.name for path in host.snapshots.iterdir()}, in_bucket(rig, "prod")

    first = wait_until(
        lambda: {n for n in set.intersection(*stores()) if n.startswith("coordinator-")}, "a tick"
    )
    wait_until(lambda: not first & set.union(*stores()), "retention to remove our first round")
    assert all(theirs | names <= store for store in stores())


def test_the_servers_flags_count_even_on_a_wrecked_host(rig, root, node_args):
    host = Host(root, data=root / "moved").join(rig)
    write(host.config, rig.minio.settings(rig.bucket, "from-file"))
    write(host.config.with_name("k3s.yaml"), rig.kube.kubeconfig.read_text())
    node_args("server", "--data-dir", str(host.data), "--etcd-s3-folder", "from-flag", "--token", "********")
    invoke("save", "--node", "n1", "--node-name", "n1")
    (name,) = in_bucket(rig, "from-flag")
    assert (host.snapshots / name).exists()

    cut_off_api_server(rig, host)
    shutil.copy(host.server / "cred/admin.kubeconfig", host.config.with_name("k3s.yaml"))
    shutil.rmtree(host.data)
    done = invoke("restore", "--to", root / "restored.db")
    assert f"s3://{rig.bucket}/from-flag/{name}" in done.stdout
    assert "as last seen" in done.stderr


async def test_a_running_service_follows_the_server_to_another_folder(rig, root, node_args):
    host = Host(root).join(rig)
    write(host.config, rig.minio.settings(rig.bucket, "old"))
    node_args("server", "--etcd-s3-folder", "old")
    configuration = await complete(load({"node-name": "n1"}, {}), make_state=True)
    async with open_coordinator(configuration.settings) as coordinator:
        node_args("server", "--etcd-s3-folder", "new")
        name = (await save(coordinator, nodes=["n1"])).snapshots[0].name
    assert (in_bucket(rig, "old"), in_bucket(rig, "new")) == (set(), {name})
    cut_off_api_server(rig, host)
    recalled = await complete(load({"node-name": "n1"}, {}), make_state=False)
    assert recalled.settings.etcd_s3_folder == "new"


async def test_the_secret_is_followed_remembered_and_never_shown(rig, root, put_secret, minio_tls, capfd):
    host = Host(root).join(rig)
    write(host.config, "etcd-s3: true\netcd-s3-config-secret: s3")
    async with open_coordinator((await complete(load({}, {}), make_state=True)).settings) as coordinator:

        async def error_of_upload():
            copies = {copy.store: copy for copy in (await save(coordinator, nodes=["n1"])).snapshots}
            assert not copies["local"].error
            return copies["s3"].error

        assert "kube-system/s3" in await error_of_upload()
        good = rig.minio.settings(rig.bucket, "first")
        put_secret(good | {"etcd-s3-secret-key": "outdated-key"})
        refusal = await error_of_upload()
        assert refusal
        put_secret(good | {"etcd-s3-retention": 7})
        assert not await error_of_upload()
        assert (len(in_bucket(rig, "first")), coordinator.storage.s3.config.retention.rounds) == (1, 7)

        bucket = minio_tls.create_bucket()
        bundle = {"metadata": {"name": "s3-ca"}, "data": {"ca.pem": minio_tls.ca.read_text()}}
        rig.kube.call("POST", f"{SYSTEM}/configmaps", bundle)
        put_secret(
            minio_tls.settings(bucket) | {"etcd-s3-endpoint-ca": "", "etcd-s3-endpoint-ca-name": "s3-ca"}
        )
        assert not await error_of_upload()
        assert coordinator.storage.s3_options.place.bucket == bucket
    cut_off_api_server(rig, host)
    listed = await asyncio.to_thread(invoke, "ls")
    assert f"s3://{bucket}/on-demand-n1-" in listed.stdout
    catalog = json.dumps([rig.kube.records(), rig.kube.config_map(), rig.kube.events()])
    seen = catalog + refusal + listed.output + "".join(capfd.readouterr())
    for key in (rig.minio.secret_key, minio_tls.secret_key, "outdated-key"):
        assert key not in seen
        assert base64.b64encode(key.encode()).decode() not in seen


async def test_a_key_file_is_read_again_for_the_next_round(rig, tmp_path):
    key = write(tmp_path / "key", "outdated-key")
    settings = rig.settings(kube=False, etcd_s3_secret_key=None, etcd_s3_secret_key_file=key)
    async with coordinator_with(settings) as coordinator:
        assert (await save(coordinator, nodes=["n1"])).status != "ok"
        write(key, rig.minio.secret_key + "\r\n")
        assert (await save(coordinator, nodes=["n1"])).status == "ok"


async def test_a_renewed_certificate_that_the_kubeconfig_names_is_used(rig, tmp_path):
    ca = write(tmp_path / "ca.crt", rig.etcd.client.ca.read_text())
    document = yaml.safe_load(rig.kube.kubeconfig.read_text())
    document["clusters"][0]["cluster"] = {"server": rig.kube.url, "certificate-authority": str(ca)}
    async with open_api(write(tmp_path / "kubeconfig", document), Timeouts(kube_rotation=0)) as api:
        with pytest.raises(ApiUnreachableError, match="certificate"):
            await api.get(SYSTEM)
        write(ca, rig.kube.identity.ca.read_text())
        assert await api.get(SYSTEM)


async def test_a_renewed_kubeconfig_is_used(rig, tmp_path):
    path = rig.kube.write_kubeconfig(tmp_path / "kubeconfig", token="expired")
    async with open_api(path, Timeouts(kube_rotation=0)) as api:
        with pytest.raises(PermanentError, match="renew"):
            await api.get(SYSTEM)
        rig.kube.write_kubeconfig(path)
        assert await api.get(SYSTEM)
        write(path, "half: [written")
        assert await api.get(SYSTEM)
