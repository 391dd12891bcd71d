"""What the chart renders, and what an API server makes of it."""

import tomllib
from itertools import product

import pytest
import yaml

from coordinator.kube.permissions import permissions
from tests.deploy.chart import CHART, NAME, ROOT, Release, helm, render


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
        ({"settings": {"etcd-s3-secret-key": "hunter2"}}, "use secretSettings"),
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
