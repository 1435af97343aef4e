"""Makes certificate authorities, and certificates that each name a job and a role."""

import contextlib
import datetime
import functools
import os
import re
import secrets
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ttp.errors import UsageError

CONTROLLER, PROCESSOR, OPERATOR = ROLES = ("controller", "processor", "operator")
AUTHORITY = "ca"
LONG = datetime.timedelta(days=3650)

_CLOCK_SKEW = datetime.timedelta(days=1)
_JOB = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Holder:
    """Whom a certificate is for."""

    role: str
    job: str
    expires: datetime.datetime

    @classmethod
    def of(cls, certificate: x509.Certificate) -> Self | None:
        with contextlib.suppress(x509.ExtensionNotFound):
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            for name in names.get_values_for_type(x509.DNSName):
                if match := re.fullmatch(rf"({'|'.join(ROLES)})\.({_JOB})\.ttp", name):
                    return cls(match[1], match[2], certificate.not_valid_after_utc)
        return None


@functools.lru_cache(1 << 16)
def has_signed(issuer: x509.Certificate, certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def usages_of(role: str) -> list[x509.ObjectIdentifier]:
    return [ExtendedKeyUsageOID.CLIENT_AUTH, *[ExtendedKeyUsageOID.SERVER_AUTH] * (role == CONTROLLER)]


def name_of(role: str, job: str) -> str:
    return f"{role}.{job}.ttp"


@dataclass(frozen=True, repr=False)
class Authority:
    certificate: x509.Certificate
    key: PrivateKeyTypes

    @classmethod
    def create(cls, secret: str | None = None) -> Self:
        """Those made from one secret vouch for each other's certificates."""
        if secret is None:
            key = ec.generate_private_key(ec.SECP256R1())
        else:
            derived = HKDF(hashes.SHA256(), 31, None, b"ttp authority 1").derive(os.fsencode(secret))
            key = ec.derive_private_key(int.from_bytes(derived) + 1, ec.SECP256R1())
        name = _subject(f"ttp-ca-{x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest.hex()[:16]}")
        builder = _builder(name, name, key, LONG).add_extension(x509.BasicConstraints(True, 0), critical=True)
        return cls(builder.sign(key, hashes.SHA256()), key)

    def issue(
        self, role: str, job: str, lifetime: datetime.timedelta = LONG
    ) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
        if not re.fullmatch(_JOB, job):
            raise UsageError(f"{job!r} cannot name a job. Use up to 63 small letters, digits and inner hyphens.")
        if not isinstance(self.key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
            raise UsageError("the CA's key is neither RSA nor ECDSA, which gRPC needs. Use another CA.")
        if self.key.public_key() != self.certificate.public_key():
            raise UsageError("the CA's key does not go with its certificate. Put in both of one pair.")
        key = ec.generate_private_key(ec.SECP256R1())
        builder = (
            _builder(self.certificate.subject, _subject(f"ttp-{role}"), key, lifetime)
            .add_extension(x509.ExtendedKeyUsage(usages_of(role)), critical=False)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name_of(role, job))]), critical=False)
        )
        return builder.sign(self.key, hashes.SHA256()), key


def ensure_credentials(directory: Path) -> None:
    """Makes a CA, and a certificate for each role, unless the directory exists. The CA's key is not kept."""
    if directory.exists():
        return
    staging = Path(tempfile.mkdtemp(dir=directory.parent, prefix=".credentials-"))
    authority, job = Authority.create(), f"run-{secrets.token_hex(4)}"
    store(staging, AUTHORITY, authority.certificate)
    for role in ROLES:
        store(staging, role, *authority.issue(role, job))
    try:
        staging.rename(directory)
    except OSError:
        shutil.rmtree(staging)
        if not directory.exists():  # or another node was quicker
            raise


def store(
    directory: Path,
    name: str,
    certificate: x509.Certificate,
    key: PrivateKeyTypes | None = None,
    password: bytes | None = None,
) -> None:
    if key:
        replace_file(directory / f"{name}.key", key_bytes(key, password))
    replace_file(directory / f"{name}.pem", certificate_bytes(certificate))


def replace_file(path: Path, data: bytes) -> None:
    """All at once, as a running job may be reading it. Only its owner can read it."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}-", delete=False) as file:
        file.write(data)
    os.replace(file.name, path)


def certificate_bytes(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(_PEM)


def key_bytes(key: PrivateKeyTypes, password: bytes | None = None) -> bytes:
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _builder(
    issuer: x509.Name, subject: x509.Name, key: ec.EllipticCurvePrivateKey, lifetime: datetime.timedelta
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=now + lifetime,
    )
