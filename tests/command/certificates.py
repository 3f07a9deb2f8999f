"""TLS certificates for the tests."""

import subprocess


def make_certificates(folder):
    """Two authorities, and certificates from them."""

    def make(name, *more):
        line = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        files = ["-subj", f"/CN={name}", "-out", f"{name}.crt", "-keyout", f"{name}.key"]
        subprocess.run([*line.split(), *files, *more], cwd=folder, check=True, capture_output=True)

    make("ca")
    make("other-ca")
    for name, authority, host in (
        ("node", "ca", "IP:127.0.0.1"),
        ("named", "ca", "DNS:ferry"),
        ("stranger", "other-ca", "IP:127.0.0.1"),
    ):
        signer = ["-CA", f"{authority}.crt", "-CAkey", f"{authority}.key"]
        make(name, *signer, "-addext", f"subjectAltName={host}")
    return folder


def tls(pem, name=None, ca="ca"):
    """The flags that trust an authority, and show a certificate if one is named."""
    own = [f"--tls-cert={pem / name}.crt", f"--tls-key={pem / name}.key"] if name else []
    return [f"--tls-ca={pem / ca}.crt", *own]
