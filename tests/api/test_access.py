"""The API's tokens and TLS certificate, and the refusal of plain HTTP off loopback."""

import ssl
import sys

import pytest

from coordinator.api import access, server
from coordinator.config.settings import load
from coordinator.core.errors import UsageError
from coordinator.rig import network, process
from coordinator.rig.certificates import Authority
from coordinator.rig.instance import BlockingApiClient
from tests.support import wait_until
from tests.support.services import coordinator_on


def test_a_generated_token_is_private_and_outlives_a_restart(etcd, tmp_path):
    with coordinator_on(etcd, tmp_path, api_token=None) as service:
        path = tmp_path / ".coordinator" / "token"
        token = path.read_text().strip()
        assert path.stat().st_mode & 0o777 == 0o600
        service.restart()
        assert service.get("/v1/snapshots", headers={"Authorization": ""}).status == 401
        assert service.get("/v1/snapshots", headers={"Authorization": f"Bearer {token}"}).status == 200
        assert token not in service.log


def test_a_token_file_is_followed_as_it_changes(etcd, tmp_path):
    path = tmp_path / "secret"
    path.write_text("old\n")
    with coordinator_on(etcd, tmp_path, api_token=None, api_token_file=path) as service:
        path.write_text("new\n")
        for service.token, status in (("old", 401), ("new", 200)):
            assert service.get("/v1/snapshots").status == status


async def test_the_save_token_follows_its_file_and_never_gains_full_rights(tmp_path):
    path = tmp_path / "save"
    settings = load({"api-token": "full", "api-save-token-file": str(path)}, {}).settings
    path.write_text("full")
    with pytest.raises(UsageError, match="api-save-token equals api-token"):
        access.Tokens(settings)
    path.write_text("old")
    tokens = access.Tokens(settings)
    for content, rights in (
        ("new", {b"old": None, b"new": "save", b"full": "all"}),
        ("", {b"": None, b"new": "save"}),
        ("full", {b"new": None, b"full": "save"}),
    ):
        path.write_text(content)
        assert {offered: await tokens.rights_of(offered) for offered in rights} == rights


@pytest.mark.endurance
def test_with_scope_node_the_save_token_saves_every_member_and_deletes_nothing(rig):
    instances = rig.node_instances(api_save_token="save-only", kube=False)
    for instance in instances:
        instance.start(wait=False)
    for instance in instances:
        instance.wait_ready()
    client = BlockingApiClient(instances[1].url, "save-only")
    saved = client.post().json()
    assert (saved["status"], len(saved["snapshots"])) == ("ok", 6)
    assert client.request("DELETE", f"/v1/snapshots/{saved['snapshots'][0]['name']}").status == 403
    status = client.get("/v1/status").json()
    assert (status["verdict"], [store["copies"] for store in status["stores"]]) == ("protected", [1, 3])


@pytest.mark.endurance
def test_tls_serves_clients_that_trust_its_ca_and_follows_a_renewal(etcd, tmp_path):
    service = coordinator_on(etcd, tmp_path)
    address = service.settings["api-listen"]
    identity = Authority(tmp_path / "tls").issue("api", address.partition(":")[0])
    service.settings |= {"api-tls-cert": identity.cert, "api-tls-key": identity.key}
    ls = [sys.executable, "-m", "coordinator", "ls", "--api-url", f"https://{address}"]
    environment = {"COORDINATOR_API_TOKEN": service.token}
    try:
        service.start(wait=False)
        context = ssl.create_default_context(cafile=identity.ca)
        wait_until(lambda: network.answers(f"https://{address}/readyz", context))
        assert process.run([*ls, "--api-tls-ca", identity.ca], env=environment).stdout.startswith("Name")
        untrusting = process.run(ls, env=environment, check=False)
        assert untrusting.returncode == 1
        assert "api-tls-ca" in untrusting.stderr
        identity.key.write_text("half written")
        wait_until(lambda: "keeps its earlier certificate" in service.log)
        assert network.answers(f"https://{address}/readyz", context)
        Authority(tmp_path / "tls").issue("api", address.partition(":")[0])
        renewed = ssl.create_default_context(cafile=identity.ca)
        wait_until(lambda: network.answers(f"https://{address}/readyz", renewed))
        assert not network.answers(f"https://{address}/readyz", context)
    finally:
        service.kill()


class WentOnError(Exception):
    pass


@pytest.mark.parametrize("address", ["0.0.0.0:9579", ":9579", "[::]:9579", "backup.invalid:9579"])
async def test_plain_http_off_loopback_needs_api_insecure(address, monkeypatch):
    def first_step(*_):  # Stands before any socket is made, so this test never listens.
        raise WentOnError

    monkeypatch.setattr(server, "run_service", first_step)
    with pytest.raises(UsageError, match="not on loopback"):
        await server.serve(load({"api-listen": address}, {}).settings)
    with pytest.raises(WentOnError):
        await server.serve(load({"api-listen": address, "api-insecure": "true"}, {}).settings)
