"""Creates a site's private certificate authority (CA), and the server certificates that it signs."""

import secrets
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from promalloc.model.addresses import as_ip

CA_LIFETIME = timedelta(days=30 * 365)
SERVER_LIFETIME = timedelta(days=10 * 365)
WARNING_PERIOD = timedelta(days=30)
_CLOCK_SKEW = timedelta(days=1)  # a machine whose clock is behind must accept a new certificate


class CertificateAuthority(NamedTuple):
    """A CA's private key and self-signed certificate."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        name = _subject(f"promalloc site CA {secrets.token_hex(4)}")  # unique, as a user may trust two sites
        certificate = (
            _certificate_builder(name, key, datetime.now(UTC) + CA_LIFETIME, is_ca=True)
            .issuer_name(name)
            .sign(key, hashes.SHA256())
        )
        return cls(key, certificate)

    @classmethod
    def load(cls, pem: bytes) -> Self:
        """Parses the text of `private_pem`. Raises ValueError for anything else."""
        try:
            key = serialization.load_pem_private_key(pem, password=None)
        except TypeError:
            raise ValueError("the key has a passphrase") from None
        certificate = x509.load_pem_x509_certificate(pem)
        if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
            raise ValueError("the key is not that of the certificate")
        return cls(key, certificate)

    @property
    def public_pem(self) -> str:
        return _certificate_pem(self.certificate)

    @property
    def private_pem(self) -> str:
        return self.public_pem + _key_pem(self.key)

    def issue(self, title: str, names: Iterable[str]) -> str:
        """Returns a server's certificate for these host names and IP addresses, and its new key, as PEM."""
        key = ec.generate_private_key(ec.SECP256R1())
        expires = min(datetime.now(UTC) + SERVER_LIFETIME, self.certificate.not_valid_after_utc)
        certificate = (
            _certificate_builder(_subject(title), key, expires, is_ca=False)
            .issuer_name(self.certificate.subject)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()), False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
            .add_extension(x509.SubjectAlternativeName(map(_general_name, names)), False)
            .sign(self.key, hashes.SHA256())
        )
        return _certificate_pem(certificate) + _key_pem(key)


class Validity(NamedTuple):
    """The names and expiry time of the first certificate in a PEM file."""

    path: Path
    names: frozenset[str]
    expires: datetime

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a PEM file. Raises OSError, or ValueError if the file has no certificate."""
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        lists = (each.value for each in certificate.extensions)
        names = (name for each in lists if isinstance(each, x509.SubjectAlternativeName) for name in each)
        return cls(
            path, frozenset(str(name.value).lower() for name in names), certificate.not_valid_after_utc
        )

    def warning(self) -> str | None:
        """Returns a warning if the certificate has expired or will soon, and otherwise None."""
        now = datetime.now(UTC)
        if now + WARNING_PERIOD < self.expires:
            return None
        verb = "expires" if now < self.expires else "expired"
        return f"The certificate in {self.path} {verb} on {self.expires:%Y-%m-%d}"


def _certificate_builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, expires: datetime, is_ca: bool
) -> x509.CertificateBuilder:
    """Returns a builder with the extensions that strict verification requires, as in Python 3.13."""
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - _CLOCK_SKEW)
        .not_valid_after(expires)
        .add_extension(x509.BasicConstraints(is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _subject(title: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, title)])


def _general_name(name: str) -> x509.GeneralName:
    return x509.IPAddress(ip) if (ip := as_ip(name)) else x509.DNSName(name)


def _certificate_pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def _key_pem(key: ec.EllipticCurvePrivateKey) -> str:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*form, serialization.NoEncryption()).decode()
