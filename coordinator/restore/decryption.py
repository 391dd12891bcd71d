"""Private keys together with their public halves, and the record that one of them has opened a copy."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyrage
import structlog

from coordinator.config.files import read_small_file
from coordinator.core.errors import CoordinatorError, UsageError, describe
from coordinator.repository.note_types import KeyProof, fingerprint, public_key
from coordinator.restore.sources import RestoreSource

log = structlog.get_logger()

HEAD_BYTES = 256 << 10  # An age file's header and its first chunk of 64 KiB.


class Keyring(list[Any]):
    """The keys of an identity file. pyrage cannot tell an SSH key's public half, so that is kept here."""

    ssh_public_key = ""

    @classmethod
    def load(cls, path: Path) -> "Keyring":
        """Blocking."""
        keys = cls(load_identities(path))
        if isinstance(keys[0], pyrage.ssh.Identity):
            keys.ssh_public_key = _ssh_public_key(path)
        return keys


def recipients_that_open(head: bytes, keys: Sequence[Any]) -> list[str]:
    """Blocking. The public halves of the keys that open the age file which begins with `head`."""
    ssh = keys.ssh_public_key if isinstance(keys, Keyring) else ""
    opening = (key for key in keys if len(keys) == 1 or _opens(head, key))
    found = (ssh if isinstance(key, pyrage.ssh.Identity) else str(key.to_public()) for key in opening)
    return [public_key(recipient) for recipient in found if recipient]


async def record_proof(source: RestoreSource, recipients: Sequence[str]) -> None:
    """Note in the bucket that these recipients' keys opened a copy. A refusal stops nothing."""
    store, copy = source.store, source.copy
    if not (store and copy and store.name == "s3"):
        return
    try:
        for recipient in recipients:
            proof = KeyProof(recipient=recipient, opened=copy.name, time=store.now().replace(microsecond=0))
            await store.notes.put(fingerprint(recipient), proof)
    except CoordinatorError as error:
        log.warning("the key opened the copy, but that could not be noted in the bucket", error=str(error))


def _opens(head: bytes, key: Any) -> bool:
    """The head alone ends in an error, but the right key has given the first chunk by then."""
    plain = io.BytesIO()
    with contextlib.suppress(pyrage.DecryptError, OSError):
        pyrage.decrypt_io(io.BytesIO(head), plain, [key])
    return plain.tell() > 0


def _ssh_public_key(path: Path) -> str:
    from Crypto.PublicKey import ECC, RSA

    with contextlib.suppress(OSError, ValueError):
        private = read_small_file(path).strip()
        with contextlib.suppress(ValueError):
            return RSA.import_key(private).public_key().export_key(format="OpenSSH").decode()
        return ECC.import_key(private).public_key().export_key(format="OpenSSH")
    log.warning("the public half of identity-file cannot be read, so it proves no recipient", path=str(path))
    return ""


AGE_MAGICS = (b"age-encryption.org/v1", b"-----BEGIN AGE ENCRYPTED FILE-----")


class NoKeyError(UsageError):
    """The copy may be sound, but we cannot look inside."""


def load_identities(path: Path) -> list[Any]:
    """Blocking. No error repeats anything of the file."""
    try:
        content = read_small_file(path)
    except OSError as error:
        raise UsageError(f"identity-file: cannot read {path}: {describe(error)}", "fix the path") from None
    try:
        if b"PRIVATE KEY-----" in content:
            return [pyrage.ssh.Identity.from_buffer(content)]
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
        if lines:
            return [pyrage.x25519.Identity.from_str(line) for line in lines]
    except (pyrage.IdentityError, UnicodeError):
        pass
    raise UsageError(
        f"identity-file: {path} must hold AGE-SECRET-KEY-1… lines, as age-keygen writes them, "
        "or an SSH private key without a passphrase"
    )
