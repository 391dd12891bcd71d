"""Decrypts age files: reads the private keys, decrypts a stream, and records which keys have worked.

age calls a private key an *identity*, and its public half a *recipient*.
"""

import contextlib
import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyrage
import structlog

from coordinator.config.files import read_small_file
from coordinator.core.errors import CoordinatorError, UsageError, describe
from coordinator.repository.note_types import KeyProof, fingerprint, public_key
from coordinator.restore.sources import RestoreSource

log = structlog.get_logger()

AGE_MAGICS = (b"age-encryption.org/v1", b"-----BEGIN AGE ENCRYPTED FILE-----")
AGE_HEAD_BYTES = 256 << 10  # Enough for an age file's header and its first chunk of 64 KiB.

AgeKeys = Sequence[Any]  # pyrage's identities, for which it has no type.


class NoKeyError(UsageError):
    """No key at hand decrypts the copy. The copy itself may well be intact."""


class _SshKey(list[Any]):
    """A list of one SSH identity, with its public half, which pyrage cannot derive."""

    recipient = ""


def load_identities(path: Path) -> list[Any]:
    """Read the age keys, or the one SSH key, in an identity file. Blocking. No error quotes the file."""
    try:
        content = read_small_file(path)
    except OSError as error:
        raise UsageError(f"identity-file: cannot read {path}: {describe(error)}", "fix the path") from error
    with contextlib.suppress(pyrage.IdentityError, UnicodeError):
        if b"PRIVATE KEY-----" in content:
            keys = _SshKey([pyrage.ssh.Identity.from_buffer(content)])
            keys.recipient = _ssh_public_key(content.strip(), path)
            return keys
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
        if lines:
            return [pyrage.x25519.Identity.from_str(line) for line in lines]
    raise UsageError(
        f"identity-file: {path} must hold AGE-SECRET-KEY-1… lines, as age-keygen writes them, "
        "or an SSH private key without a passphrase"
    )


def _ssh_public_key(private: bytes, path: Path) -> str:
    from Crypto.PublicKey import ECC, RSA  # Slow to import, and only needed for an SSH key.

    with contextlib.suppress(ValueError):
        return RSA.import_key(private).public_key().export_key(format="OpenSSH").decode()
    with contextlib.suppress(ValueError):
        return ECC.import_key(private).public_key().export_key(format="OpenSSH")
    log.warning("the public half of identity-file cannot be read, so it proves no recipient", path=str(path))
    return ""


def decrypt(read: Callable[[int], bytes], write: Callable[[bytes], object], keys: AgeKeys) -> str | None:
    """Decrypt what `read` gives into `write`. Return age's error message, or None on success. Blocking.

    An exception from `read` or `write` is raised as it is. pyrage would turn it into text, and a failed
    download would then look like a damaged file.
    """
    raised: list[Exception] = []

    def call(function: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return function(argument)
        except Exception as error:
            raised.append(error)
            raise

    def write_all(data: bytes) -> int:
        call(write, data)
        return len(data)

    file = SimpleNamespace(read=partial(call, read), write=write_all, flush=lambda: None)
    try:
        pyrage.decrypt_io(file, file, list(keys))
    except Exception as error:
        if raised:
            raise raised[0] from None
        return describe(error)
    return None


def recipients_that_open(head: bytes, keys: AgeKeys) -> list[str]:
    """Return the public halves of the keys that decrypt the age file that begins with `head`. Blocking.

    Call it only after `keys` have decrypted that file, since a single key is not tried again.
    """
    ssh = keys.recipient if isinstance(keys, _SshKey) else ""
    opening = (key for key in keys if len(keys) == 1 or _opens(head, key))
    found = (ssh if isinstance(key, pyrage.ssh.Identity) else str(key.to_public()) for key in opening)
    return [public_key(recipient) for recipient in found if recipient]


def _opens(head: bytes, key: Any) -> bool:
    """Whether the key decrypts the first chunk. Decrypting only a file's head always ends in an error."""
    plain = io.BytesIO()
    decrypt(io.BytesIO(head).read, plain.write, [key])
    return plain.tell() > 0


async def record_proof(source: RestoreSource, recipients: Sequence[str]) -> None:
    """Write a note in the source's shared store for each recipient whose key has decrypted the copy.

    The status reads these notes. If the store refuses them, that is only a warning.
    """
    store, copy = source.store, source.copy
    if not (store and copy and store.shared):
        return
    try:
        for recipient in recipients:
            proof = KeyProof(recipient=recipient, opened=copy.name, time=store.now().replace(microsecond=0))
            await store.notes.put(fingerprint(recipient), proof)
    except CoordinatorError as error:
        log.warning("the key opened the copy, but that could not be noted in the bucket", error=str(error))
