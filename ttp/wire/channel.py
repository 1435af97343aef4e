"""Mutual TLS channels to the controller."""

from dataclasses import dataclass
from pathlib import Path

import grpc

from ttp.core.messages import PING_S
from ttp.errors import ControllerLost, UsageError

SERVICE = "ttp.v1.Control"
RANK_METHOD = f"/{SERVICE}/Rank"
LAUNCHER_METHOD = f"/{SERVICE}/Launcher"
# The run's own CA vouches for the controller, so its certificate need not name a host.
CONTROLLER_NAME = "ttp-controller"
MAX_MESSAGE_BYTES = 32 << 20
CONNECT_TIMEOUT_S = 30
_WEEKS_MS = 2_000_000_000

SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server could share a taken port
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_ping_strikes", 0),
)
_ANY_CLIENT = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.ssl_target_name_override", CONTROLLER_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_pings_without_data", 0),
)
# A call may wait for hours, so pings find out when the controller's host has gone.
OPERATOR_OPTIONS = (*_ANY_CLIENT, ("grpc.keepalive_time_ms", 10_000))
CLIENT_OPTIONS = (
    *_ANY_CLIENT,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.client_idle_timeout_ms", 2**31 - 1),  # for ever, as a spare may wait
    # These pings need no GIL, so they tell a busy rank from a frozen one. The controller alone judges silence.
    ("grpc.keepalive_time_ms", int(PING_S * 1000)),
    ("grpc.keepalive_timeout_ms", _WEEKS_MS),
    ("grpc.http2.ping_timeout_ms", _WEEKS_MS),
)


@dataclass(frozen=True, repr=False)
class Identity:
    authority: bytes
    certificate: bytes
    key: bytes

    @classmethod
    def load(cls, directory: Path, role: str) -> "Identity":
        try:
            return cls(*((directory / name).read_bytes() for name in ("ca.pem", f"{role}.pem", f"{role}.key")))
        except OSError as error:
            raise UsageError(
                f"cannot read {error.filename}: {error.strerror}. "
                "Use the controller's run directory, as the user who started it."
            ) from None

    def for_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.key, self.certificate)

    def for_server(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([(self.key, self.certificate)], self.authority, require_client_auth=True)


def unreachable(address: str, credentials: Path) -> ControllerLost:
    return ControllerLost(
        f"no controller answered at {address} within {CONNECT_TIMEOUT_S} s. "
        f"Check that it runs there, and that {credentials} holds its credentials."
    )


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"{address!r} is not an address. Write it as HOST:PORT, such as 127.0.0.1:29400.")
    return host.strip("[]"), int(port)
