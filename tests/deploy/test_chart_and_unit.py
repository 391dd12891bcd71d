"""What the chart renders, the service's whole job with what it installs, and the systemd unit's text."""

import tomllib
from itertools import product

import pytest
import yaml

from coordinator.app.coordinator import ABANDON_SECONDS, FLUSH_SECONDS
from coordinator.catalog import crd
from coordinator.catalog.snapshot_file import DRILL_DEPTH, DRILL_RESULT
from coordinator.config.settings import Settings
from coordinator.kube.permissions import permissions
from tests.deploy.chart import CHART, NAME, ROOT, Pod, Release, helm, render
from tests.support import wait_until
from tests.support.catalog import assert_agreement, complaints, ready_records, wait_for_agreement
from tests.support.checks import keys_under_policy
from tests.support.retention import left
from tests.support.services import YEARLY, start_together


def granted(objects):
    roles = {(o["kind"], o["metadata"].get("namespace", "")): o for o in objects if "rules" in o}
    found = set()
    for binding in (o for o in objects if "roleRef" in o):
        namespace = binding["metadata"].get("namespace", "")
        role = roles.pop((binding["roleRef"]["kind"], namespace))
        assert binding["roleRef"]["name"] == role["metadata"]["name"]
        assert binding["subjects"] == [{"kind": "ServiceAccount", "name": NAME, "namespace": "backup"}]
        for rule in role["rules"]:
            names = rule.get("resourceNames", [""])
            found |= set(product(rule["verbs"], rule["resources"], rule["apiGroups"], [namespace], names))
    return found


@pytest.mark.parametrize(
    ("values", "needed"),
    [
        ({}, permissions("k3s")),
        ({"preset": "kubeadm"}, permissions("k3s", crd_missing=True)),
        (
            {"preset": "rke2", "settings": {"etcd-s3-config-secret": "s3"}, "rbac": {"s3CaConfigMap": "ca"}},
            permissions("rke2", s3_secret="s3", s3_ca_configmap="ca"),
        ),
    ],
)
def test_it_grants_exactly_the_permissions_that_the_service_uses(values, needed):
    assert granted(render(**values)) == {(p.verb, p.resource, p.group, p.namespace, p.name) for p in needed}


@pytest.mark.parametrize(
    ("values", "port"),
    [
        ({}, "6444"),
        ({"preset": "rke2"}, "6443"),
        ({"preset": "kubeadm"}, "6443"),
        ({"host": {"apiServerPort": 8443}}, "8443"),
        ({"host": {"apiServerPort": 0}}, "0"),
        ({"host": {"apiServerPort": None}}, "6444"),  # As after `helm upgrade --reuse-values`.
    ],
)
def test_pods_are_told_where_their_nodes_api_server_listens(values, port):
    (pod,) = [o["spec"]["template"]["spec"] for o in render(**values) if o["kind"] == "DaemonSet"]
    assert {"name": "KUBERNETES_LOCAL_PORT", "value": port} in pod["containers"][0]["env"]


def test_notifications_and_defragmentation_are_set_like_other_settings():
    objects = render(
        settings={"cluster-name": 'prod: "eu"', "defrag-schedule-cron": False, "defrag-threshold": 40},
        secretSettings={"notify-url": {"name": "chat", "key": "urls"}},
    )
    by_kind = {o["kind"]: o for o in objects}
    (file,) = map(yaml.safe_load, by_kind["ConfigMap"]["data"].values())
    names = ("cluster-name", "defrag-schedule-cron", "defrag-threshold", "notify-url-file")
    assert [file[name] for name in names] == ['prod: "eu"', "off", 40, "/etc/coordinator/secrets/notify-url"]
    (volume,) = [v for v in by_kind["DaemonSet"]["spec"]["template"]["spec"]["volumes"] if "projected" in v]
    source = {"secret": {"name": "chat", "items": [{"key": "urls", "path": "notify-url"}]}}
    assert source in volume["projected"]["sources"]


def test_the_pod_monitor_picks_the_pods_and_trusts_their_ca():
    objects = render(podMonitor={"create": True, "labels": {"release": "prometheus"}})
    by_kind = {o["kind"]: o for o in objects}
    monitor, pods = by_kind["PodMonitor"]["spec"], by_kind["DaemonSet"]["spec"]["template"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    ca = endpoint["tlsConfig"]["ca"]["secret"]
    assert monitor["selector"]["matchLabels"].items() <= pods["metadata"]["labels"].items()
    assert endpoint["port"] == pods["spec"]["containers"][0]["ports"][0]["name"]
    assert any(
        o["kind"] == "Secret" and o["metadata"]["name"] == ca["name"] and ca["key"] in o["data"]
        for o in objects
    )


def test_by_default_a_daemonset_sees_no_live_data_and_writes_only_beside_the_snapshots():
    (pod,) = [o["spec"]["template"]["spec"] for o in render() if o["kind"] == "DaemonSet"]
    (container,) = pod["containers"]
    on_host = {v["name"]: v["hostPath"]["path"] for v in pod["volumes"] if "hostPath" in v}
    mounts = {m["mountPath"]: m for m in container["volumeMounts"] if m["name"] in on_host}
    assert all(path == on_host[mount["name"]] for path, mount in mounts.items())
    assert {
        path.removeprefix("/var/lib/rancher/k3s/server/"): m["readOnly"] for path, m in mounts.items()
    } == {
        "db/snapshots": False,
        "db/snapshots-sqlite": False,
        "db/.metadata": False,
        "db/.coordinator": False,
        "tls/etcd": True,
        "token": True,
        "/etc/rancher/k3s": True,
    }
    assert (pod["hostNetwork"], container["securityContext"]["readOnlyRootFilesystem"]) == (True, True)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert container["image"].endswith(f":{version}")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"preset": "k4s"}, "preset"),
        ({"setings": {}}, "setings"),
        ({"preset": "kubeadm", "datastore": "sqlite"}, "only k3s runs on SQLite"),
        ({"datastore": "sqlite", "settings": {"etcd-endpoints": "a:1"}}, "etcd-endpoints is for etcd"),
        ({"settings": {"etcd-s3-secret-key": "hunter2"}}, "use secretSettings"),
        ({"settings": {"notify-url": "json://127.0.0.1/hunter2"}}, "use secretSettings"),
        ({"settings": {"etcd-snapshot-dir": "/unmounted"}}, "use host.snapshotDir"),
    ],
)
def test_bad_values_are_refused_by_name(values, message):
    done = helm("template", CHART, values=values, check=False)
    assert (done.returncode, message in done.stderr, "hunter2" in done.stderr) == (1, True, False)


def test_every_preset_and_scope_passes_the_api_server(rig):
    objects = [
        item
        for preset, scope in product(("k3s", "rke2", "kubeadm"), ("node", "cluster"))
        for item in render("kube-system", preset=preset, scope=scope)
        if item["kind"] != "Secret" or preset == "k3s"
    ]
    distinct = list(dict.fromkeys(map(yaml.safe_dump, objects)))
    flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    accepted = rig.kubectl("create", *flags, "--filename=-", input="---\n".join(distinct))
    assert (accepted.count("daemonset.apps/"), accepted.count("deployment.apps/")) == (3, 3)


def test_an_upgrade_keeps_the_tokens_and_the_certificate_and_restarts_the_pods(rig):
    def state():
        template = release.get("daemonsets")["spec"]["template"]
        return release.secret(f"{NAME}-token") | release.secret(f"{NAME}-tls"), template

    release = Release(rig)
    release.install()
    secrets, template = state()
    assert len(set(secrets.values())) == 5
    release.install(settings={"keep-daily": 7, "drill-schedule-cron": False})
    assert state()[0] == secrets
    assert state()[1] != template
    settings = yaml.safe_load(release.get("configmaps")["data"]["config.yaml"])
    assert (settings["keep-daily"], settings["drill-schedule-cron"]) == (7, "off")


def k3s_host(rig, place):
    """The bucket is named only in a drop-in of k3s's."""
    rig.kube.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd.DEFINITION)
    client, server = rig.etcd.client, "/var/lib/rancher/k3s/server"
    files = {
        f"{server}/tls/etcd/server-ca.crt": client.ca.read_text(),
        f"{server}/tls/etcd/client.crt": client.cert.read_text(),
        f"{server}/tls/etcd/client.key": client.key.read_text(),
        f"{server}/token": "the-server-token\n",
        "/etc/rancher/k3s/config.yaml": "etcd-disable-snapshots: true\n",
        "/etc/rancher/k3s/config.yaml.d/s3.yaml": yaml.safe_dump(place),
    }
    return files, f"{server}/db/snapshots", {}


def kubeadm_host(rig, place):
    """No CRD, and no etcd role."""
    for member in rig.etcd.members:
        rig.kube.create_node(member.node, ["control-plane"], {})
    rig.kube.call("DELETE", "/api/v1/nodes/cp1")
    client = rig.etcd.client
    files = {
        "/etc/kubernetes/pki/etcd/ca.crt": client.ca.read_text(),
        "/etc/kubernetes/pki/etcd/healthcheck-client.crt": client.cert.read_text(),
        "/etc/kubernetes/pki/etcd/healthcheck-client.key": client.key.read_text(),
    }
    return files, "/var/lib/etcd-snapshot-coordinator/snapshots", place


@pytest.mark.parametrize(
    ("preset", "scope", "host"), [("k3s", "node", k3s_host), ("kubeadm", "cluster", kubeadm_host)]
)
@pytest.mark.endurance
@pytest.mark.timeout(600)
def test_it_saves_prunes_deletes_reconciles_and_drills(private_rig, monkeypatch, preset, scope, host):
    rig, release = private_rig, Release(private_rig)
    keys = keys_under_policy(rig.minio, rig.bucket, rig.folder)
    release.create_secret("s3", keys)
    place = {k: v for k, v in rig.minio.settings(rig.bucket, rig.folder).items() if k not in keys}
    files, snapshots, settings = host(rig, place)
    monkeypatch.setattr(rig, "snapshot_dir", lambda node: rig.scratch / node / snapshots[1:])
    settings |= {"etcd-endpoints": list(rig.etcd.endpoints), "etcd-snapshot-retention": 1}
    settings |= {"etcd-snapshot-schedule-cron": YEARLY, "drill-schedule-cron": YEARLY}
    values = {
        "preset": preset,
        "scope": scope,
        "api": {"address": "$(HOST_IP)", "port": rig.subnet.port()},
        "secretSettings": {name: {"name": "s3", "key": name} for name in keys},
    }
    release.install(**values, settings=settings)
    members = rig.etcd.members if scope == "node" else rig.etcd.members[:1]
    pods = [Pod(release, member, files) for member in members]
    start_together(pods)
    first, last = pods[0], pods[-1]
    tokens = release.secret(f"{NAME}-token")

    reply = last.request("POST", "/v1/snapshots", tokens["save-token"])
    assert (reply.status, reply.json()["status"], reply.json()["catalog"]) == (201, "ok", "published"), (
        reply.text
    )
    assert_agreement(rig, 6)
    local = [record["spec"] for record in ready_records(rig) if "s3" not in record["spec"]]
    assert {spec["nodeName"] for spec in local} == {member.node for member in members}
    old = left(rig, "s3")
    assert (done := first.exec("save")).returncode == 0, done.stderr
    assert (done := first.exec("prune", "--api-url", f"https://{last.host}:{last.port}")).returncode == 0, (
        done.stderr
    )
    assert_agreement(rig, 6)
    assert old.isdisjoint(left(rig, "s3"))
    assert first.request("DELETE", f"/v1/snapshots/{max(left(rig, 's3'))}", tokens["token"]).status == 200
    assert_agreement(rig, 4)
    wait_until(rig.kube.events, "an Event")

    # One pod is upgraded. It rebuilds its records, drills, and still trusts its peers.
    assert first.stop() == 0
    for record in ready_records(rig):
        if "s3" in record["spec"] or record["spec"]["nodeName"] == first.member.node:
            rig.kubectl("delete", "etcdsnapshotfile", record["metadata"]["name"])
    release.install(**values, settings=settings | {"drill-schedule-cron": "@every 5s"})
    first.schedule()
    first.start()
    wait_for_agreement(rig, 4)

    def drills():
        notes = [record["metadata"].get("annotations", {}) for record in ready_records(rig)]
        return {(note.get(DRILL_RESULT), note.get(DRILL_DEPTH)) for note in notes}

    wait_until(lambda: ("good", "boot") in drills(), "a drill", timeout=90, interval=0.5)
    assert first.request("POST", "/v1/snapshots", tokens["token"]).json()["status"] == "ok"
    assert (done := last.exec("check")).returncode == 0, done.stdout + done.stderr
    for pod in pods:
        assert [line for line in complaints(pod) if "skipped a tick" not in line] == []  # Drills are slow.
        assert pod.stop() == 0
        pod.assert_wrote_only_to_writable_mounts()
        assert not [secret for secret in (*tokens.values(), *keys.values()) if secret in pod.log]


LINES = (ROOT / "deploy" / "systemd" / f"{CHART.name}.service").read_text().splitlines()
UNIT = dict(line.split("=", 1) for line in LINES if "=" in line and not line.startswith("#"))


def test_the_unit_may_write_where_each_distribution_keeps_snapshots_and_shares_are_mounted():
    lines = (line.partition("=")[2] for line in LINES if line.startswith("ReadWritePaths="))
    databases = (Settings(distribution=name).snapshot_directory.parent for name in ("k3s", "rke2"))
    # With "-", a path that is missing does not stop the start.
    assert " ".join(lines).split() == [f"-{path}" for path in (*databases, f"/mnt/{CHART.name}")]


def test_the_unit_and_the_chart_leave_time_for_a_clean_stop():
    needed = Settings().shutdown_grace.total_seconds() + ABANDON_SECONDS + FLUSH_SECONDS
    (pod,) = [item["spec"]["template"]["spec"] for item in render() if item["kind"] == "DaemonSet"]
    assert min(int(UNIT["TimeoutStopSec"]), pod["terminationGracePeriodSeconds"]) > needed
