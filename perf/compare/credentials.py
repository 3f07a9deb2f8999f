"""Throwaway secrets for the encrypted measurements."""

import secrets
import subprocess
from pathlib import Path

from .processes import require


def new_token() -> dict[str, str]:
    """The variables with which Tensorferry encrypts."""
    return {"TENSORFERRY_TOKEN": secrets.token_hex(32)}


def new_certificate(folder: Path) -> tuple[bytes, bytes]:
    """A key, and a certificate for 127.0.0.1 that it signed, as PEM."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
        "-subj /CN=compare -addext subjectAltName=IP:127.0.0.1"
    )
    files = "-keyout", str(key), "-out", str(certificate)
    subprocess.run([require("openssl"), *request.split(), *files], check=True, timeout=30)
    return key.read_bytes(), certificate.read_bytes()
