"""No token or key appears in a reply, a log or a stored file."""

import base64
import json
import secrets

import pyrage
import pytest

from tests.support import FaultProxy, wait_until
from tests.support.catalog import failure_records
from tests.support.forward_proxy import ForwardProxy
from tests.support.services import is_put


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
