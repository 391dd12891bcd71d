"""The Kubernetes and distribution versions in sidecars."""

import pytest

from coordinator.backup.versions import KnownVersions, versions_in
from coordinator.kube.facts import Facts
from coordinator.repository.sidecars import Origin
from tests.support.services import coordinator_with, save


@pytest.mark.parametrize(
    ("server", "nodes", "kubeadm", "expected"),
    [
        ("v1.31.4+k3s1", [], False, ("v1.31.4", "v1.31.4+k3s1", "k3s")),
        ("", ["v1.9.9+rke2r1", "v1.10.0+rke2r2"], False, ("v1.10.0", "v1.10.0+rke2r2", "rke2")),
        ("v1.32.0-rc.1+k3s1", ["v1.32.0+k3s1"], False, ("v1.32.0", "v1.32.0+k3s1", "k3s")),
        ("v1.34.3", ["v1.33.1"], True, ("v1.34.3", "v1.34.3", "kubeadm")),
        ("v1.34.3", [], False, ("v1.34.3", "", None)),
        ("v1.34.3\n; reboot", ["latest"], True, ("", "", None)),
    ],
)
def test_the_highest_reported_version_counts_and_tells_the_kind(server, nodes, kubeadm, expected):
    found = versions_in(Facts(server_version=server, node_versions=frozenset(nodes), kubeadm_nodes=kubeadm))
    assert (found.kubernetes, found.distribution, found.kind) == expected
    origin = Origin("p", "n", "r", "scheduled", "uid", kubernetes_version="v1", cluster_kind=found.kind)
    assert Origin.from_metadata(origin.to_metadata()) == origin


async def test_a_process_that_starts_while_kubernetes_is_down_has_the_versions_last_seen(tmp_path):
    await KnownVersions(tmp_path).given(Facts(server_version="v1.31.4+k3s1"))
    assert (await KnownVersions(tmp_path).given(Facts())).distribution == "v1.31.4+k3s1"
    (tmp_path / "versions.json").write_text("{")
    assert not (await KnownVersions(tmp_path).given(Facts())).kubernetes


async def test_each_sidecar_has_the_version_of_the_api_server(rig):
    version = rig.kube.call("GET", "/version")["gitVersion"]
    async with coordinator_with(rig.instance("n1").settings) as coordinator:
        await save(coordinator, nodes=["n1"])
        copies, _ = await coordinator.storage.copies()
    assert [copy.origin.kubernetes_version for copy in copies] == [version.partition("+")[0]] * 2
