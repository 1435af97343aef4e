"""A server's own certificate, which may be rotated, and its checks on those of its callers."""

import asyncio
import contextlib
import datetime
import functools
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from cryptography import x509

from ttp.errors import UsageError
from ttp.wire.certs import CONTROLLER, Holder, has_signed
from ttp.wire.credentials import Credentials, Identity

_REVIEW_S = 1.0
_NOTICE = datetime.timedelta(days=1)
Context = grpc.aio.ServicerContext[Any, Any]
Expel = Callable[[grpc.StatusCode, str], object]


class Gate:
    """TLS checks a certificate once, at the handshake. This checks it at each call, and while the call lasts."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self.identity = self._served = credentials.identity(CONTROLLER)
        self._withdrawn: set[x509.Certificate] = set()  # authorities
        self._calls: dict[bytes, set[Expel]] = {}  # by certificate
        self._problem = ""
        self._warned: set[str] = set()  # roles

    def for_server(self) -> grpc.ServerCredentials:
        def configuration() -> grpc.ServerCertificateConfiguration:
            identity = self._served = self.identity
            return grpc.ssl_server_certificate_configuration([(identity.key, identity.certificate)], identity.authority)

        return grpc.dynamic_ssl_server_credentials(
            configuration(),
            lambda: None if self._served is self.identity else configuration(),  # type: ignore[arg-type,return-value]
            require_client_authentication=True,
        )

    async def check(self, context: Context, role: str) -> bytes:
        pem = next(iter(context.auth_context().get("x509_pem_cert", ())), b"")
        holder, _ = _read(pem)
        job = self.identity.holder.job
        if holder is None or holder.job != job:
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED, f"the certificate is not for the job {job}. Use its own."
            )
        elif holder.role != role:
            reason = f"the certificate is for the {holder.role} role. Use one for the {role} role."
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)
        elif reason := self._lapse(pem):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)
        return pem

    @contextlib.contextmanager
    def watching(self, pem: bytes, expel: Expel) -> Iterator[None]:
        self._calls.setdefault(pem, set()).add(expel)
        try:
            yield
        finally:
            self._calls[pem].remove(expel)
            if not self._calls[pem]:
                del self._calls[pem]

    def expiries(self) -> dict[str, float]:
        """By role, the first among the certificates in use."""
        return {each.role: each.expires.timestamp() for each in self._holders()}

    async def review(self, warn: Callable[[str], object]) -> None:
        while True:
            await asyncio.sleep(_REVIEW_S)
            try:
                self._rotate(await asyncio.to_thread(self.credentials.identity, CONTROLLER))
                self._problem = ""
            except UsageError as error:  # The files may be halfway through a rotation.
                if self._problem != str(error):
                    warn(f"the controller cannot renew its certificate: {error}")
                self._problem = str(error)
            soon = datetime.datetime.now(datetime.UTC) + _NOTICE
            expiring = {holder.role: holder for holder in self._holders() if holder.expires < soon}
            for role in expiring.keys() - self._warned:
                warn(
                    f"a {role} certificate expires at {expiring[role].expires:%F %T} UTC. Issue another before then, "
                    "as nothing is repaired or saved without it"
                )
            self._warned = set(expiring)
            for pem, calls in list(self._calls.items()):
                for expel in list(calls) if (reason := self._lapse(pem)) else ():
                    expel(grpc.StatusCode.UNAUTHENTICATED, reason)

    def _holders(self) -> list[Holder]:
        """The last to expire first."""
        holders = {self.identity.holder, *filter(None, (_read(pem)[0] for pem in self._calls))}
        return sorted(holders, key=lambda holder: holder.expires, reverse=True)

    def _rotate(self, identity: Identity) -> None:
        if identity != self.identity:
            old, new = (set(x509.load_pem_x509_certificates(each.authority)) for each in (self.identity, identity))
            self.identity, self._withdrawn = identity, (self._withdrawn | old) - new

    def _lapse(self, pem: bytes) -> str:
        holder, certificate = _read(pem)
        now = datetime.datetime.now(datetime.UTC)
        if holder and holder.expires <= now:
            return f"the certificate expired at {holder.expires:%F %T} UTC. Issue another with `ttp certs issue`."
        if self.identity.holder.expires <= now:
            return "the controller's own certificate has expired. Issue another with `ttp certs issue`."
        if certificate and any(has_signed(authority, certificate) for authority in self._withdrawn):
            trusted = x509.load_pem_x509_certificates(self.identity.authority)
            if not any(has_signed(authority, certificate) for authority in trusted):
                return "the certificate's CA is no longer trusted. Use one from the new CA."
        return ""


@functools.lru_cache(1 << 15)
def _read(pem: bytes) -> tuple[Holder | None, x509.Certificate | None]:
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        return Holder.of(certificate), certificate
    except (ValueError, x509.DuplicateExtension):
        return None, None
