"""Certificates with any key type and any period of validity."""

import ipaddress
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

KEYS = {
    "P-256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "P-384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "P-521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "Ed25519": ed25519.Ed25519PrivateKey.generate,
}


@dataclass
class Certificate:
    """A certificate with its private key."""

    key: object
    certificate: x509.Certificate

    @property
    def pem(self):
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    def write(self, cert_file, key_file):
        cert_file.write_bytes(self.pem)
        key_file.write_bytes(
            self.key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
        return cert_file, key_file

    def server_context(self, directory):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self.write(directory / "server.crt", directory / "server.key"))
        return context


def issue(issuer=None, *addresses, key_type="P-256", days=(-1, 1)):
    """Issue a certificate. Without addresses it is a CA, and without an issuer a root."""
    key, serial, now = KEYS[key_type](), x509.random_serial_number(), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, str(serial))])
    signer, signer_name = (issuer.key, issuer.certificate.subject) if issuer else (key, name)
    builder = x509.CertificateBuilder(
        signer_name, name, key.public_key(), serial, now + timedelta(days[0]), now + timedelta(days[1])
    ).add_extension(x509.BasicConstraints(not addresses, None), critical=True)
    if addresses:
        names = [
            x509.DNSName(address) if address[0].isalpha() else x509.IPAddress(ipaddress.ip_address(address))
            for address in addresses
        ]
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    digest = None if isinstance(signer, ed25519.Ed25519PrivateKey) else hashes.SHA256()
    return Certificate(key, builder.sign(signer, digest))
