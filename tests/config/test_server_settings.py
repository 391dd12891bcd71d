"""Commands with no flags, on a server whose settings are ones that people really run k3s with."""

import json

import pytest

from coordinator.api.in_process import open_coordinator
from coordinator.config.settings import load
from coordinator.kube.server_settings import read_node_args
from coordinator.rig.instance import Instance
from tests.support.forward_proxy import ForwardProxy
from tests.support.hosts import install, write
from tests.support.restores import invoke
from tests.support.services import save

INSTALLERS_SCHEDULE = r"0 \*/6 \* \* \*"
PASSWORD = "proxy-password"
SOCKS = f"socks5://me:{PASSWORD}@127.0.0.1:1"


@pytest.fixture
def host(host, etcd):
    """A server whose datastore-endpoint names the rig's etcd."""
    ours = etcd.settings()
    datastore = {"endpoint": "endpoints", "cafile": "cacert", "certfile": "cert", "keyfile": "key"}
    host.drop_in("00.yaml", {f"datastore-{key}": ours[f"etcd-{name}"] for key, name in datastore.items()})
    return host


def failures():
    findings = json.loads(invoke("check", "-o", "json", code=1).stdout)["findings"]
    return {(item["subject"], item["check"]): item for item in findings if item["status"] == "failed"}


def test_a_schedule_as_the_installer_wrote_it_stops_only_the_schedule(host, tmp_path):
    unit = install(tmp_path, "--etcd-snapshot-schedule-cron", INSTALLERS_SCHEDULE)
    assert str(unit) in invoke("save").stderr
    invoke("restore", "--to", tmp_path / "restored.db")
    assert f"in place of an unusable value from {unit}" in invoke("config").stdout
    assert "'0 */6 * * *'" in failures()["settings", "etcd-snapshot-schedule-cron"]["remedy"]
    status = json.loads(invoke("status", "-o", "json", code=3).stdout)
    (problem,) = (reason for reason in status["reasons"] if reason["level"] == "problem")
    assert str(unit) in problem["text"] and "'0 */6 * * *'" in problem["remedy"]


@pytest.mark.endurance
def test_the_service_runs_without_that_schedule_and_is_not_protected(host, tmp_path):
    unit = install(tmp_path, "--etcd-snapshot-schedule-cron", INSTALLERS_SCHEDULE)
    settings = {"cluster-config": host.config, "data-dir": host.data, "drill-schedule-cron": "off"}
    with Instance(tmp_path / "instance", settings) as service:
        assert service.post("/v1/snapshots").json()["status"] == "ok"
        status = service.get("/v1/status").json()
        assert (status["verdict"], status["next_run"]) == ("at-risk", None)
        assert str(unit) in status["reasons"][0]["text"] and str(unit) in service.log


@pytest.mark.endurance
def test_a_socks_proxy_stops_only_s3_and_nothing_goes_around_it(host, s3_proxy, minio, tmp_path):
    s3 = minio.settings(minio.create_bucket()) | {"etcd-s3-endpoint": s3_proxy.url, "etcd-s3-proxy": SOCKS}
    write(host.config, s3)
    saved = invoke("save", code=3)
    name = min(path.name for path in host.snapshots.iterdir())
    restored = invoke("restore", name, "--to", tmp_path / "restored.db")
    latest = invoke("restore", "--to", tmp_path / "latest.db")
    found, status = failures(), invoke("status", code=3)
    assert not s3_proxy.requests
    assert "SOCKS" in found["settings", "etcd-s3-proxy"]["detail"]
    assert str(host.config) in saved.stderr and str(host.config) in status.stdout
    state = "".join(path.read_text() for path in host.server.glob("db/.coordinator/**/*.json"))
    assert PASSWORD not in saved.output + restored.output + latest.output + status.output + str(found) + state


async def test_a_running_service_stops_and_resumes_s3_as_the_proxy_changes(host, minio):
    bucket = minio.create_bucket()
    write(host.config, minio.settings(bucket))
    async with open_coordinator(load({}, {}).settings) as coordinator:

        async def save_and_look():
            errors = {copy.store: copy.error for copy in (await save(coordinator, nodes=["n1"])).snapshots}
            reasons = (await coordinator.status.current()).reasons
            return errors, [reason.level for reason in reasons if reason.text.startswith("The setting")]

        proxy = host.drop_in("10.yaml", {"etcd-s3-proxy": SOCKS})
        errors, levels = await save_and_look()
        assert (bool(errors["local"]), bool(errors["s3"]), levels) == (False, True, ["problem"])
        assert not minio.keys(bucket)
        proxy.unlink()
        errors, levels = await save_and_look()
        assert not (errors["s3"] or levels)


def test_an_alias_and_the_keys_and_proxy_in_the_environment_file_are_used(host, minio, tmp_path):
    bucket = minio.create_bucket()
    write(host.config, {"snapshot-compress": True})
    with ForwardProxy(minio.url, login=f"me:{PASSWORD}") as proxy:
        # Only the proxy knows this endpoint, and relays to our own MinIO.
        flags = ("--etcd-s3", "--etcd-s3-insecure", "--etcd-s3-endpoint=minio.test")
        variables = (
            f"AWS_ACCESS_KEY_ID='{minio.access_key}'\nAWS_SECRET_ACCESS_KEY='{minio.secret_key}'\n"
            f"HTTP_PROXY='http://me:{PASSWORD}@{proxy.endpoint}'\n"
        )
        install(tmp_path, *flags, "--etcd-s3-bucket", bucket, variables=variables)
        assert load({}, {}).settings.s3_options().proxy
        done = invoke("save", "--node", "n1", "--log-level", "debug")
    (name,) = (path.name for path in host.snapshots.iterdir())
    assert name.endswith(".zip") and name in minio.keys(bucket)
    seen = done.output + minio.read(bucket, f".metadata/{name}").decode()
    assert PASSWORD not in seen and minio.secret_key not in seen


async def test_the_flags_of_a_server_with_an_external_datastore_are_found():
    class Api:
        """Has one Node, which is labelled as control plane only."""

        async def list(self, path, selector):
            flags = json.dumps(["server", "--etcd-snapshot-retention", "9"])
            node = {"metadata": {"name": "cp1", "annotations": {"k3s.io/node-args": flags}}}
            return [node] if "control-plane" in selector else []

    assert (await read_node_args(Api(), "k3s", "cp1", "")).flags["etcd-snapshot-retention"] == "9"
