"""A throw-away certificate authority for the rig's servers and clients."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import trustme


@dataclass(frozen=True)
class Identity:
    """The PEM files of one certificate, its key and its CA. It is valid for a server and for a client."""

    ca: Path
    cert: Path
    key: Path

    @classmethod
    def at(cls, directory: Path, name: str) -> "Identity":
        """Return the paths that `Authority.issue` uses for this name. The files need not exist yet."""
        return cls(directory / "ca.crt", directory / f"{name}.crt", directory / f"{name}.key")

    def client_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca)
        context.load_cert_chain(self.cert, self.key)
        return context


class Authority:
    """A new certificate authority that writes its files into `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._ca = trustme.CA()
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "ca.crt").write_bytes(self._ca.cert_pem.bytes())

    def issue(self, name: str, *hosts: str) -> Identity:
        """Write a certificate and key that are valid for these hosts and for 127.0.0.1."""
        # etcd checks a peer's source address against its certificate; on loopback that is 127.0.0.1.
        leaf = self._ca.issue_cert(*hosts, "127.0.0.1", common_name=name)
        identity = Identity.at(self.directory, name)
        identity.cert.write_bytes(leaf.cert_chain_pems[0].bytes())
        write_private(identity.key, leaf.private_key_pem.bytes().decode())
        return identity


def write_private(path: Path, text: str) -> Path:
    """Write a file that only its owner can read, and return its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.write_text(text)
    return path
