"""Decrypting Secrets that the API server encrypted at rest, and refusing a bad configuration."""

import base64
import json
import os

import pytest
from Crypto.Cipher import AES
from Crypto.Util.Padding import pad

from coordinator.core.errors import PermanentError, UsageError
from coordinator.objects.encryption_at_rest import AtRestDecryptor
from coordinator.rig.cluster import Rig
from tests.objects.scene import PASSWORD, Scene, actions, reasons


def write_config(path, *resources):
    """Each of `resources` is a resource, a provider and its key."""
    path.parent.mkdir(parents=True, exist_ok=True)
    entries = [
        {
            "resources": [resource],
            "providers": [
                {provider: {"keys": [{"name": "k1", "secret": base64.b64encode(key).decode()}]}},
                {"identity": {}},
            ],
        }
        for resource, provider, key in resources
    ]
    document = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration"}
    path.write_text(json.dumps(document | {"resources": entries}))
    return path


@pytest.mark.endurance
def test_secrets_that_a_real_api_server_encrypted_come_back(tmp_path):
    config = tmp_path / "k3s" / "server" / "cred" / "encryption-config.json"
    others = ("configmaps", "aesgcm", os.urandom(32))
    write_config(config, ("secrets", "aescbc", old := os.urandom(32)), others)
    rig = Rig(tmp_path / "rig", size=1)
    rig.kube.extra_args = [f"--encryption-provider-config={config}"]
    with rig:
        scene = Scene(rig, data_dir=str(tmp_path / "elsewhere"))
        space = scene.space()
        data = {"password": base64.b64encode(PASSWORD.encode()).decode()}
        space.add("secrets/aescbc", data=data)
        space.add("configmaps/aesgcm", data=data)
        space.add("serviceaccounts/plain")

        # A rotation to another provider, which keeps the old key for reading.
        document = json.loads(write_config(config, ("secrets", "aescbc", old), others).read_text())
        newer = {"secretbox": {"keys": [{"name": "k2", "secret": base64.b64encode(os.urandom(32)).decode()}]}}
        document["resources"][0]["providers"].insert(0, newer)
        config.write_text(json.dumps(document))
        rig.kube.kill()
        rig.kube.start()
        space.add("secrets/secretbox", data=data)
        encrypted = [item for item in space.items if "plain" not in item]
        for item in encrypted:
            resource, provider = item.split("/")
            (value,) = rig.etcd.keys(f"/registry/{resource}/{space.name}/{provider}").values()
            assert value.startswith(f"k8s:enc:{provider}:".encode())
        space.delete()

        report = scene.undelete(space, code=3)
        assert all("--encryption-config" in reasons(report)[item] for item in encrypted)
        assert actions(report)["serviceaccounts/plain"] == "created"
        scene.undelete(space, "--data-dir", tmp_path / "k3s")
        assert [space.get(item)["data"] for item in encrypted] == 3 * [data]


def test_a_wrong_aescbc_key_is_named_even_when_the_padding_happens_to_fit(tmp_path):
    at_rest = AtRestDecryptor(write_config(tmp_path / "config", ("secrets", "aescbc", bytes(32))))
    noise = AES.new(bytes(32), AES.MODE_CBC, iv=bytes(16)).encrypt(pad(b"what a wrong key gives", 16))
    with pytest.raises(PermanentError, match="aescbc key 'k1'"):
        at_rest.open(b"/key", b"k8s:enc:aescbc:v1:k1:" + bytes(16) + noise)


@pytest.mark.parametrize(
    "rest",
    [b"", b"kms:v2:vault:x", b"aescbc", b"aescbc:v1:k1:" + bytes(16), b"aesgcm:v1:k1:", b"secretbox:v1:k1:x"],
)
def test_a_value_that_cannot_be_opened_gets_an_error_of_ours(tmp_path, rest):
    providers = (("secrets", provider, bytes(32)) for provider in ("aescbc", "aesgcm", "secretbox"))
    with pytest.raises(PermanentError, match="encrypted at rest"):
        AtRestDecryptor(write_config(tmp_path / "config", *providers)).open(b"/key", b"k8s:enc:" + rest)


@pytest.mark.parametrize("text", ["", "[hidden", "resources: hidden", "resources: [{providers: [hidden]}]"])
def test_a_bad_config_is_refused_without_quoting_it(tmp_path, text):
    (path := tmp_path / "config").write_text(text)
    with pytest.raises(UsageError, match="is not the API server's") as caught:
        AtRestDecryptor(path)
    assert "hidden" not in str(caught.value).replace(str(path), "")


def test_an_endless_configuration_and_one_that_aliases_blow_up_are_refused(tmp_path):
    path = tmp_path / "encryption.yaml"
    path.write_text(
        "k: &k {name: a, secret: YQ==}\n"
        f"p: &p {{aescbc: {{keys: [{'*k,' * 100}]}}}}\n"
        f"resources: [{{providers: [{'*p,' * 100}]}}]"
    )
    with pytest.raises(UsageError, match="encryption-config"):
        AtRestDecryptor(path)
    os.truncate(path, 2 << 20)
    with pytest.raises(UsageError, match="larger than 1 MiB"):
        AtRestDecryptor(path)
