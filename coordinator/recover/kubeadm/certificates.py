"""Issues a host's certificates anew with the cluster's own CAs, as `kubeadm certs renew` would. No I/O."""

import contextlib
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from coordinator.core.errors import PermanentError
from coordinator.core.times import format_time

_LIFETIME = timedelta(days=365)  # As kubeadm's.
_CLOCK_SKEW = timedelta(hours=1)
_RENEW_BEFORE = timedelta(days=7)  # A cluster that has just come back should not fail again the next day.
_END = b"-----END CERTIFICATE-----"
_BEGIN = b"-----BEGIN CERTIFICATE-----"


@dataclass(frozen=True)
class Authority:
    """One of the cluster's CAs. `key` is None if it is kept elsewhere, as with kubeadm's external CA mode."""

    path: str  # Of its certificate.
    certificates: bytes  # During a rotation the file holds the old CA and the new one.
    key: bytes | None = field(repr=False)


def certificates_in(pem: bytes | None) -> list[x509.Certificate]:
    """Return the certificates in a PEM file, which may hold a key too. A file of another kind has none."""
    try:
        return x509.load_pem_x509_certificates(pem or b"")
    except ValueError:
        return []


def same_authority(one: bytes | None, other: bytes | None) -> bool:
    """Whether two CA files share a key. A CA whose certificate was only extended is still the same."""
    return any(a.public_key() == b.public_key() for a in certificates_in(one) for b in certificates_in(other))


def renewed(
    name: str, pem: bytes, authorities: Sequence[Authority], now: datetime, address: str = ""
) -> bytes:
    """Return `pem` with its first certificate issued anew, if that is about to expire or lacks `address`.

    The key, the subject and all old names stay, and so does the rest of the file. Raises `PermanentError`
    if the certificate is of no use as it is and its CA cannot sign. `name` is for that error.
    """
    if not (found := certificates_in(pem)):
        return pem
    old = found[0]
    extensions = {extension.oid: (extension.value, extension.critical) for extension in old.extensions}
    known, critical = extensions.get(x509.SubjectAlternativeName.oid, (None, False))
    names = list(known) if isinstance(known, x509.SubjectAlternativeName) else []
    lacks = bool(address) and x509.IPAddress(ipaddress.ip_address(address)) not in names
    if not lacks and old.not_valid_after_utc > now + _RENEW_BEFORE:
        return pem
    if lacks:
        names.append(x509.IPAddress(ipaddress.ip_address(address)))
        extensions[x509.SubjectAlternativeName.oid] = (x509.SubjectAlternativeName(names), critical)
    try:
        authority = next((a for a in authorities if has_signed(a, pem)), None)
        new = _issue(authority, old.subject, old.public_key(), list(extensions.values()), now)
    except PermanentError as error:
        if not lacks and old.not_valid_after_utc > now:
            return pem
        why = f"is not for {address}" if lacks else f"expired at {format_time(old.not_valid_after_utc)}"
        raise PermanentError(f"the certificate in {name} {why}, and {error.cause}", error.remedy) from None
    return pem[: pem.index(_BEGIN)] + new.rstrip() + pem[pem.index(_END) + len(_END) :]


def kubelet_client(node: str, authority: Authority, now: datetime) -> bytes:
    """Return a new client certificate and its key for a node's kubelet, as the one file that it expects."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATION_NAME, "system:nodes"),
            x509.NameAttribute(NameOID.COMMON_NAME, f"system:node:{node}"),
        ]
    )
    extensions = [
        (x509.BasicConstraints(ca=False, path_length=None), True),
        (x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]), False),
    ]
    try:
        certificate = _issue(authority, subject, key.public_key(), extensions, now)
    except PermanentError as error:
        raise PermanentError(
            f"the kubelet has no client certificate, and {error.cause}", error.remedy
        ) from None
    return certificate + key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )


def has_signed(authority: Authority, pem: bytes) -> bool:
    """Whether a CA has signed the first certificate in a PEM file."""
    for certificate in certificates_in(authority.certificates):
        with contextlib.suppress(ValueError, TypeError, IndexError, InvalidSignature):
            certificates_in(pem)[0].verify_directly_issued_by(certificate)
            return True
    return False


def _issue(
    authority: Authority | None,
    subject: x509.Name,
    public_key: CertificatePublicKeyTypes,
    extensions: Sequence[tuple[x509.ExtensionType, bool]],
    now: datetime,
) -> bytes:
    issuer, key = _signer(authority, now)
    builder = x509.CertificateBuilder(
        issuer_name=issuer.subject,
        subject_name=subject,
        public_key=public_key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=min(now + _LIFETIME, issuer.not_valid_after_utc),
    )
    for value, critical in extensions:
        if not isinstance(value, x509.AuthorityKeyIdentifier):
            builder = builder.add_extension(value, critical)
    with contextlib.suppress(x509.ExtensionNotFound):
        identifier = issuer.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value
        builder = builder.add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(identifier), critical=False
        )
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _signer(
    authority: Authority | None, now: datetime
) -> tuple[x509.Certificate, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey]:
    remedy = "write the host's files with 'coordinator kit extract', and replace it with one from your CA"
    if authority is None:
        raise PermanentError("none of the cluster's CAs has signed it", remedy)
    try:
        key = serialization.load_pem_private_key(authority.key or b"", password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
        issuers = [c for c in certificates_in(authority.certificates) if c.public_key() == key.public_key()]
        if issuers:
            issuer = max(issuers, key=lambda certificate: certificate.not_valid_after_utc)
            if issuer.not_valid_after_utc <= now:
                raise PermanentError(f"its CA {authority.path} has expired", "check this host's clock")
            return issuer, key
    raise PermanentError(f"the key of its CA {authority.path} is not at hand", remedy)
