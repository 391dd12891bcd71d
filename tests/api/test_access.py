"""The API's tokens and TLS: whom the service admits, whom its client trusts, and that no secret shows."""

import base64
import json
import re
import secrets
import ssl
import sys

import pyrage
import pytest
import trustme

from coordinator.api import access, server
from coordinator.api.client import SHARED_NAME, connect_to_url
from coordinator.config.settings import load
from coordinator.core.errors import UnavailableError, UsageError
from coordinator.rig import network, process
from coordinator.rig.certificates import Authority
from coordinator.rig.instance import BlockingApiClient
from tests.support import FaultProxy, wait_until
from tests.support.catalog import failure_records
from tests.support.forward_proxy import ForwardProxy
from tests.support.http_clients import Answer, stub_server
from tests.support.services import coordinator_on, is_put, start_together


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
    start_together(instances)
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


@pytest.mark.parametrize(
    ("name", "trust", "accepted"),
    [
        ("127.0.0.1", "api-tls-ca", True),
        (SHARED_NAME, "api-tls-ca", True),
        ("another-service", "api-tls-ca", False),
        (SHARED_NAME, "another CA", False),
        ("127.0.0.1", "system", True),
        (SHARED_NAME, "system", False),
    ],
)
async def test_the_shared_name_counts_only_from_the_given_ca(tmp_path, monkeypatch, name, trust, accepted):
    authority, ca = trustme.CA(), tmp_path / "ca.crt"
    (trustme.CA() if trust == "another CA" else authority).cert_pem.write_to_path(ca)
    if trust == "system":
        monkeypatch.setenv("SSL_CERT_FILE", str(ca))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    listing = Answer(200, '{"items": []}', {"Content-Type": "application/json"})
    async with stub_server(listing, context) as stub:
        url = f"https://127.0.0.1:{stub.port}"
        async with connect_to_url(url, "token", None if trust == "system" else ca) as client:
            if accepted:
                await client.listing()
            else:
                with pytest.raises(UnavailableError, match="cannot trust"):
                    await client.listing()
    tokens = re.findall("Authorization: (.*)\r", "".join(stub.requests))
    assert tokens == ["Bearer token"] * accepted


@pytest.mark.endurance
def test_no_secret_shows_anywhere_after_successes_and_failures(rig, tmp_path):
    names = ("api", "save", "wrong", "proxy", "cluster", "heartbeat")
    secret = {name: secrets.token_hex(12) for name in names}
    key = pyrage.x25519.Identity.generate()
    (tmp_path / "age.key").write_text(f"{key}\n")
    login = f"me:{secret['proxy']}"
    secret |= {
        "access key": rig.minio.access_key,
        "secret key": rig.minio.secret_key,
        "kubeconfig": rig.kube.token,
        "age": str(key),
        "proxy login": base64.b64encode(login.encode()).decode(),
    }
    with (
        ForwardProxy(rig.minio.url, login=login) as proxy,
        FaultProxy(proxy.url) as s3,
        FaultProxy(rig.minio.url) as monitor,
    ):
        beats = monitor.answer(500)
        service = rig.serve(
            log_level="debug",
            api_token=secret["api"],
            api_save_token=secret["save"],
            token=f"K10{'a' * 64}::server:{secret['cluster']}",
            etcd_s3_proxy=f"http://{login}@{s3.endpoint}",
            heartbeat_url=f"{monitor.url}/ping/{secret['heartbeat']}",
            encrypt_to=str(key.to_public()),
            identity_file=tmp_path / "age.key",
            etcd_snapshot_retention=1,
        )
        seen = {}

        def ask(status, method, path, body=None, token="api"):
            reply = service.request(method, path, body, headers={"Authorization": f"Bearer {secret[token]}"})
            seen[f"reply {len(seen)} to {method} {path}"] = f"{reply.headers}{reply.text}"
            assert reply.status == status, reply.text
            return reply

        def run(code, *command):
            result = service.run(*command)
            seen[f"output {len(seen)} of {command[0]}"] = result.stdout + result.stderr
            assert result.returncode == code, result.stderr

        ask(201, "POST", "/v1/snapshots", token="save")
        copies = ask(201, "POST", "/v1/snapshots").json()["snapshots"]
        ask(200, "POST", "/v1/prune")
        run(0, "verify", copies[-1]["name"], "--depth", "checksum")
        wait_until(lambda: beats.hits, "the heartbeat")
        s3.answer(403, "SignatureDoesNotMatch", is_put)
        ask(500, "POST", "/v1/snapshots", {"nodes": ["n1"]})
        s3.answer(407, "ProxyLogin")
        ask(500, "POST", "/v1/snapshots", {"nodes": ["n2"]})
        ask(502, "GET", "/v1/snapshots")
        ask(500, "POST", "/v1/prune")
        ask(401, "POST", "/v1/snapshots", token="wrong")
        ask(403, "POST", "/v1/prune", token="save")
        ask(400, "POST", "/v1/snapshots", {"token": secret["api"]})
        ask(400, "POST", "/v1/snapshots", f'{{"name": "{secret["api"]}'.encode())
        ask(400, "POST", f"/v1/snapshots?token={secret['api']}")
        ask(413, "POST", "/v1/snapshots", secret["api"].encode() * 3000)
        s3.refuse()
        for path in ("/", "/v1/status", "/metrics", "/openapi.json"):
            ask(200, "GET", path)
        wait_until(lambda: failure_records(rig) and rig.kube.events())
        service.stop()

    keys = rig.minio.keys(rig.bucket)
    places = {
        "log": service.log,
        "records": rig.kube.records(),
        "events": rig.kube.events(),
        "ConfigMap": rig.kube.config_map(),
        "sidecars in S3": [rig.minio.read(rig.bucket, key).decode() for key in keys if "/.metadata/" in key],
        "object metadata": [
            rig.minio.client.head_object(Bucket=rig.bucket, Key=key)["Metadata"] for key in keys
        ],
        "sidecars on disk": contents(rig.snapshot_dir().parent / ".metadata"),
        "state": contents(rig.scratch / "n1" / "state"),
        **seen,
    }
    assert proxy.lines and all(places.values())
    texts = {place: json.dumps(content) for place, content in places.items()}
    assert [(name, place) for name in secret for place in texts if secret[name] in texts[place]] == []


def contents(directory):
    return [path.read_text("latin-1") for path in directory.rglob("*") if path.is_file()]
