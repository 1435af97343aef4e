"""Where a process gets its certificate: from a directory, or from a secret that all nodes share."""

import contextlib
import datetime
import functools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from ttp.errors import UsageError
from ttp.wire.certs import AUTHORITY, Authority, Holder, certificate_bytes, has_signed, key_bytes, name_of, usages_of

_MIN_SECRET = 20  # characters


@dataclass(frozen=True, repr=False)
class Identity:
    authority: bytes
    certificate: bytes
    key: bytes
    holder: Holder

    def for_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.key, self.certificate)


@dataclass(frozen=True)
class Credentials:
    directory: Path = Path()
    secret: str = field(default="", repr=False)
    own: bool = False  # the run's, which its first controller makes

    @classmethod
    def find(cls, in_run_dir: Path | None, given: str | os.PathLike[str] | None = None) -> Self:
        if given := given or os.environ.get("TTP_CREDENTIALS"):
            return cls(Path(given).absolute())
        if secret := os.environ.get("TTP_SECRET", "").strip():
            if len(secret) < _MIN_SECRET:
                raise UsageError(
                    f"TTP_SECRET has {len(secret)} characters, and could be guessed. "
                    f"Give at least {_MIN_SECRET} random ones, as from `openssl rand -hex 32`."
                )
            return cls(secret=secret)
        if in_run_dir is None:
            raise UsageError("there are no credentials. Give the run directory or --credentials, or set TTP_SECRET.")
        return cls(in_run_dir.absolute(), own=True)

    def __str__(self) -> str:
        return "TTP_SECRET" if self.secret else str(self.directory)

    def has(self, role: str) -> bool:
        return bool(self.secret) or (self.directory / f"{role}.pem").exists()

    def identity(self, role: str) -> Identity:
        """Reads the files anew, as they may have been rotated."""
        if self.secret:
            return _derive(self.secret, role)
        authority, chain = (self.directory / f"{name}.pem" for name in (AUTHORITY, role))
        trusted, own, key = read_certificates(authority), read_certificates(chain), read_key(chain.with_suffix(".key"))
        holder = Holder.of(own[0])
        if holder is None or holder.role != role:
            raise UsageError(
                f"{chain} is not for the {role} role. Issue one with `ttp certs issue`, "
                f"or with the DNS name {name_of(role, 'JOB')}."
            )
        if holder.expires <= datetime.datetime.now(datetime.UTC):
            raise UsageError(f"{chain} expired at {holder.expires:%F %T} UTC. Issue another with `ttp certs issue`.")
        if key.public_key() != own[0].public_key():
            raise UsageError(f"{chain} does not go with {role}.key beside it. Put in both of one pair.")
        if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
            raise UsageError(f"the key of {chain} is neither RSA nor ECDSA, which gRPC needs. Issue another.")
        if not any(has_signed(issuer, each) for issuer in trusted for each in own):
            raise UsageError(f"{chain} does not lead to a CA in {authority}. Add its intermediates to it, or its CA.")
        with contextlib.suppress(x509.ExtensionNotFound):
            if not set(usages_of(role)) <= set(own[0].extensions.get_extension_for_class(x509.ExtendedKeyUsage).value):
                raise UsageError(f"{chain} lacks a usage. Allow clientAuth, and for a controller serverAuth too.")
        pems = (b"".join(map(certificate_bytes, each)) for each in (trusted, own))
        return Identity(next(pems), next(pems), key_bytes(key), holder)


def password() -> bytes | None:
    if path := os.environ.get("TTP_KEY_PASSWORD_FILE"):
        return _read(Path(path), "Correct TTP_KEY_PASSWORD_FILE.").rstrip(b"\r\n") or None
    return os.environb.get(b"TTP_KEY_PASSWORD") or None


def read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_read(path))
    except ValueError:
        raise UsageError(f"{path} holds no certificate that can be read. Save it in PEM form.") from None


def read_key(path: Path) -> PrivateKeyTypes:
    data = _read(path)
    encrypted = b"ENCRYPTED" in data
    with contextlib.suppress(OSError):  # It is being rotated.
        if path.stat().st_mode & 0o027 and not encrypted:
            raise UsageError(f"{path} is open to other users. Run `chmod 600` on it.")
    if encrypted and not password():
        raise UsageError(f"{path} is encrypted. Set TTP_KEY_PASSWORD or TTP_KEY_PASSWORD_FILE.")
    try:
        return _parse_key(data, password() if encrypted else None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        remedy = "Check the password." if encrypted else "Save it in PEM form."
        raise UsageError(f"{path} holds no key that can be read. {remedy}") from None


@functools.lru_cache(8)
def _parse_key(data: bytes, secret: bytes | None) -> PrivateKeyTypes:
    return load_pem_private_key(data, secret)


def _read(
    path: Path, remedy: str = "Use the job's run directory, TTP_CREDENTIALS or TTP_SECRET, as their owner."
) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. {remedy}") from None


@functools.cache
def _derive(secret: str, role: str) -> Identity:
    authority = Authority.create(secret)
    certificate, key = authority.issue(role, "secret")
    holder = Holder.of(certificate)
    assert holder
    return Identity(certificate_bytes(authority.certificate), certificate_bytes(certificate), key_bytes(key), holder)
