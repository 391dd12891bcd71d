"""With encrypt-to, the backups count only once somebody has shown that a private key exists."""

import base64
import os
import textwrap

import pytest
from Crypto.PublicKey import RSA
from nacl.signing import SigningKey

from coordinator.rig.etcd import LoopbackEtcd
from tests.support.machines import QUICK, age_key, give_uid, save_everywhere
from tests.support.services import ask, run

pytestmark = pytest.mark.endurance


@pytest.fixture(scope="module")
def member(tmp_path_factory):
    with LoopbackEtcd(tmp_path_factory.mktemp("etcd"), size=1, extra_args=QUICK) as cluster:
        give_uid(cluster, "uid-a")
        cluster.etcdctl("put", "large", input=os.urandom(300_000).hex())  # Many of age's chunks.
        yield cluster


def ssh_key(path):
    """Write an Ed25519 key as ssh-keygen does, and give its public half with a comment."""

    def strings(*parts):
        return b"".join(len(part).to_bytes(4) + part for part in parts)

    key = SigningKey.generate()
    public = strings(b"ssh-ed25519", bytes(key.verify_key))
    private = bytes(8) + public + strings(bytes(key) + bytes(key.verify_key), b"")
    private += bytes(range(1, 1 + -len(private) % 8))
    body = b"openssh-key-v1\0" + strings(b"none", b"none", b"") + (1).to_bytes(4) + strings(public, private)
    lines = textwrap.fill(base64.b64encode(body).decode(), 70)
    path.write_text(f"-----BEGIN OPENSSH PRIVATE KEY-----\n{lines}\n-----END OPENSSH PRIVATE KEY-----\n")
    return f"ssh-ed25519 {base64.b64encode(public).decode()} a comment"


def status(node):
    """The verdict, and the reasons that are about keys."""
    document = node.get("/v1/status").json()
    return document["verdict"], [reason for reason in document["reasons"] if "private key" in reason["text"]]


def checks(node, *flags):
    findings = ask(node, "check", *flags, code=None)["findings"]
    return {f["check"]: f["status"] for f in findings if f["check"] in ("identity-file", "key proof")}


def test_the_status_is_at_risk_until_the_key_has_opened_a_copy(member, folder, tmp_path):
    (key, public), (unrelated, other_public) = age_key(tmp_path / "key"), age_key(tmp_path / "unrelated")
    node, laptop = folder.node(member, encrypt_to=public), folder.laptop()
    first = save_everywhere(node)
    assert checks(node, "--identity-file", unrelated) == {"identity-file": "failed", "key proof": "warning"}
    with node:
        done = run(laptop, "verify", "latest", "--depth", "checksum", "--identity-file", unrelated)
        assert "Checksum matches. Not decrypted" in done.stdout
        verdict, [reason] = status(node)
        assert verdict == "at-risk" and public in reason["text"]

        command = reason["remedy"].split("'")[1].replace("KEY", str(key)).split()
        run(laptop, *command[1:])
        assert status(node) == ("protected", [])
        second = save_everywhere(node)
        run(node, "delete", first)
        assert status(node) == ("protected", [])
    assert checks(node, "--identity-file", key) == {"identity-file": "ok", "key proof": "ok"}

    # A file with the old and the new key proves only the one that opens the copy.
    node.settings["encrypt-to"] = other_public
    (both := tmp_path / "both").write_text(unrelated.read_text() + key.read_text())
    run(laptop, "fetch", second, "--to", tmp_path / "1", "--identity-file", both)
    with node:
        assert status(node)[0] == "at-risk"
        save_everywhere(node)
        run(laptop, "restore", "latest", "--to", tmp_path / "2", "--identity-file", both)
        assert status(node) == ("protected", [])


def test_each_recipient_is_proven_by_itself(member, folder, tmp_path):
    key, public = age_key(tmp_path / "key")
    rsa = RSA.generate(2048)
    (tmp_path / "rsa").write_bytes(rsa.export_key() + b"\n")
    ssh = [ssh_key(tmp_path / "ed25519"), rsa.public_key().export_key("OpenSSH").decode()]
    node, laptop = folder.node(member, encrypt_to=",".join([public, *ssh])), folder.laptop()
    save_everywhere(node)
    with node:
        run(laptop, "fetch", "latest", "--to", tmp_path / "1", "--identity-file", tmp_path / "ed25519")
        verdict, [note] = status(node)
        assert (verdict, note["level"]) == ("protected", "note")
        assert public in note["text"] and "ssh-rsa" in note["text"] and "ssh-ed25519" not in note["text"]
        for path in (key, tmp_path / "rsa"):
            run(laptop, "verify", "latest", "--depth", "checksum", "--identity-file", path)
        assert status(node) == ("protected", [])


def test_a_restore_with_read_rights_alone_works_and_says_that_it_left_no_proof(
    member, s3_proxy, folder, tmp_path
):
    key, public = age_key(tmp_path / "key")
    save_everywhere(folder.node(member, encrypt_to=public))
    s3_proxy.answer(403, "AccessDenied", lambda request: request.method == "PUT")
    laptop = folder.laptop(etcd_s3_endpoint=s3_proxy.url, identity_file=key)
    assert "could not be noted" in run(laptop, "fetch", "latest", "--to", tmp_path / "1").stderr
    assert not folder.notes("key-proof")
