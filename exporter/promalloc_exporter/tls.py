"""Builds TLS contexts: for the exporter's and the allocator's servers, and for the --announce client."""

import ssl
from pathlib import Path


class CertificateError(Exception):
    """A certificate, key or CA file cannot be used. The message names the file."""


def server_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """Returns the TLS settings for --tls-cert and --tls-key, or None if neither is given."""
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise CertificateError("give --tls-cert and --tls-key together; both may be the same file")

    def no_passphrase() -> str:  # OpenSSL would wait for one on the terminal
        raise CertificateError(f"{key} has a passphrase: write a copy without one, with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(certificate, key, no_passphrase)
    except ssl.SSLError:
        raise CertificateError(
            f"{certificate} and {key} are not a certificate and its own private key, both in PEM format"
        ) from None
    except OSError as error:
        raise CertificateError(f"cannot read {certificate} or {key}: {error.strerror}") from None
    return context


def client_context(ca_file: Path | None) -> ssl.SSLContext:
    """Returns settings that trust only the CAs in the file, or the system's CAs if there is no file."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise CertificateError(f"{ca_file} holds no certificate in PEM format") from None
    except OSError as error:
        raise CertificateError(f"cannot read {ca_file}: {error.strerror}") from None
