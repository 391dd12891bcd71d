"""The checks of Kubernetes permissions, against the real authorizer."""

import asyncio

import pytest

from coordinator.catalog import crd
from coordinator.kube.api import KubeApi
from coordinator.kube.permissions import permissions
from coordinator.rig.kube import CONFIG_MAPS
from coordinator.status.check.kubernetes import check_kubernetes
from tests.support.checks import Account, configured, having


@pytest.mark.endurance
async def test_each_missing_permission_is_named_and_no_other(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(crd, "PLURAL", "notinstalled")  # The shared rig may have the real one.
    secrets = "/api/v1/namespaces/kube-system/secrets"
    secret = {"metadata": {"name": "check-s3"}, "stringData": {"etcd-s3-endpoint-ca-name": "check-ca"}}
    rig.kube.call("POST", secrets, secret)
    rig.kube.call("POST", CONFIG_MAPS, {"metadata": {"name": "check-ca"}})
    needed = permissions("k3s", crd_missing=True, s3_secret="check-s3", s3_ca_configmap="check-ca")
    account = Account(rig.kube, tmp_path)
    configuration = configured(
        rig.settings(s3=False, kubeconfig=account.kubeconfig, etcd_s3_config_secret="check-s3")
    )
    api = KubeApi(account.kubeconfig)
    try:
        await api.connect()
        for missing in [*needed, None]:
            account.grant([permission for permission in needed if permission != missing])
            expected = {f"kubernetes: {missing}"} if missing else set()
            for _ in range(100):
                findings = await check_kubernetes(configuration, api)
                if having(findings, "failed").keys() == expected:
                    break
                await asyncio.sleep(0.05)
            assert having(findings, "failed").keys() == expected
        assert len(having(findings, "ok")) == len(needed) + 1
        rig.kube.call("DELETE", f"{secrets}/check-s3")
        assert having(await check_kubernetes(configuration, api), "failed").keys() == {
            "kubernetes: etcd-s3-config-secret"
        }
    finally:
        await api.close()
        rig.kube.call("DELETE", f"{CONFIG_MAPS}/check-ca")
