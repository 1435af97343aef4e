"""Mutual TLS channels to a controller, and the limits on what they carry."""

from typing import Any

import grpc

from ttp.core.messages import PING_S
from ttp.wire.certs import CONTROLLER, name_of
from ttp.wire.credentials import Identity

SERVICE = "ttp.v1.Control"
ATTACH = f"/{SERVICE}/Attach"
CONFER = f"/{SERVICE}/Confer"
VIA = "ttp-via"  # metadata for a relay: the controller that the stream is for
LEADER = "ttp-leader"  # metadata from a backup: where to ask instead
MAX_MESSAGE_BYTES = 32 << 20
MAX_LANES = 1024  # on one stream
CONNECT_TIMEOUT_S = 30
REDIAL_S = 0.5  # at most, between attempts
_UNANSWERED_MS = 10_000

Options = tuple[tuple[str, Any], ...]

SERVER_OPTIONS: Options = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server could share a taken port
    ("grpc.enable_channelz", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server.max_pending_requests", 1 << 18),  # all ranks come at once
    ("grpc.server.max_pending_requests_hard_limit", 1 << 19),
    # To forget connections whose hosts have gone. One that is only suspended opens another.
    ("grpc.keepalive_time_ms", 3_600_000),
)
_ANY_CLIENT: Options = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit an old one's back-off
    ("grpc.keepalive_timeout_ms", _UNANSWERED_MS),
    ("grpc.http2.ping_timeout_ms", _UNANSWERED_MS),
)
OPERATOR_OPTIONS: Options = (*_ANY_CLIENT, ("grpc.keepalive_time_ms", 10_000))
CLIENT_OPTIONS: Options = (
    *_ANY_CLIENT,
    ("grpc.min_reconnect_backoff_ms", 5000),  # gRPC's limit on one attempt to connect
    ("grpc.client_idle_timeout_ms", 2**31 - 1),  # for ever, as a spare may wait
    ("grpc.keepalive_time_ms", int(PING_S * 1000)),  # These need no GIL, so they tell a busy rank from a frozen one.
)


def to_controller(
    address: str, identity: Identity, options: Options = CLIENT_OPTIONS
) -> tuple[str, grpc.ChannelCredentials, Options]:
    """The arguments for a channel. Any of the job's controllers will do, on whatever host."""
    expected = ("grpc.ssl_target_name_override", name_of(CONTROLLER, identity.holder.job))
    return address, identity.for_client(), (*options, expected)
