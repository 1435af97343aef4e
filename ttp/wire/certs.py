"""A private certificate authority for one run."""

import datetime
import tempfile
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ttp.wire.channel import CONTROLLER_NAME

_LIFETIME = datetime.timedelta(days=3650)
_CLOCK_SKEW = datetime.timedelta(days=1)
_USAGES = {"controller": ExtendedKeyUsageOID.SERVER_AUTH, "processor": ExtendedKeyUsageOID.CLIENT_AUTH}


def ensure_credentials(directory: Path) -> None:
    """Makes a CA, and a certificate for each role, unless the directory exists. The CA's key is not kept."""
    if directory.exists():
        return
    staging = Path(tempfile.mkdtemp(dir=directory.parent, prefix=".credentials-"))
    ca_key = ec.generate_private_key(ec.SECP256R1())
    ca = _certificate("ca", ca_key).add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    (staging / "ca.pem").write_bytes(ca.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    for role, usage in _USAGES.items():
        key = ec.generate_private_key(ec.SECP256R1())
        builder = _certificate(role, key).add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
        if role == "controller":
            builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(CONTROLLER_NAME)]), False)
        certificate = builder.sign(ca_key, hashes.SHA256())
        (staging / f"{role}.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        (staging / f"{role}.key").touch(mode=0o600)
        (staging / f"{role}.key").write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
    staging.rename(directory)


def _name(role: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"ttp-{role}")])


def _certificate(role: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=_name("ca"),
        subject_name=_name(role),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=now + _LIFETIME,
    )
