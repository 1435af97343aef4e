"""Read-only HTTP, on threads of its own."""

import contextlib
import errno
import ipaddress
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from ttp.errors import UsageError
from ttp.wire.addresses import join_address, split_address

Route = Callable[[], tuple[str, bytes]]  # gives the content's type, and the content


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, routes: Mapping[str, Route], *, private: bool) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.routes = routes
        self.local_only = private and _names_loopback(str(self.server_address[0]))


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        # Any web site can give a name of its own this machine's loopback address.
        if self.server.local_only and not _names_loopback(self.headers.get("Host", "localhost")):
            self.send_error(HTTPStatus.MISDIRECTED_REQUEST, explain="Ask for it as localhost, or set page_listen")
        elif route := self.server.routes.get(self.path.partition("?")[0]):
            self._answer(route)
        else:
            self.send_error(HTTPStatus.NOT_FOUND, explain=f"Here are only {', '.join(self.server.routes)}")

    do_HEAD = do_GET

    def _answer(self, route: Route) -> None:
        try:
            kind, content = route()
        except TimeoutError:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain="The controller is busy or has ended")
            return
        self.send_response(HTTPStatus.OK)
        headers = {"Content-Type": kind, "Content-Length": str(len(content)), "Cache-Control": "no-store"}
        for name, value in (headers | {"X-Content-Type-Options": "nosniff"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, format: str, *args: object) -> None:
        pass


def _names_loopback(host: str) -> bool:
    try:
        name = host if host == "::1" else urlsplit(f"//{host}").hostname
        return name == "localhost" or ipaddress.ip_address(name or "").is_loopback
    except ValueError:
        return False


@contextlib.contextmanager
def serving(
    address: str, setting: str, routes: Mapping[str, Route], *, sharing: bool, private: bool = False
) -> Iterator[str]:
    """Yields the address that it has."""
    host, port = split_address(address)
    for candidate in (port, 0):
        try:
            server = _Server(host, candidate, routes, private=private)
            break
        except (OSError, TypeError) as error:
            if not (sharing and candidate and getattr(error, "errno", 0) == errno.EADDRINUSE):
                reason, remedy = getattr(error, "strerror", error), f"Free the port, or change --{setting}."
                raise UsageError(f"cannot listen on {address}: {reason}. {remedy}") from None
    threading.Thread(target=server.serve_forever, name="ttp-http", daemon=True).start()
    try:
        yield join_address(host, server.server_address[1])
    finally:
        server.socket.shutdown(socket.SHUT_RDWR)  # This wakes it, and frees the port for a restart.
        server.shutdown()
        server.server_close()
