"""Finds this process's TCP connections, for libraries that do not expose their own."""

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from ttp.core.messages import PING_S

_LAST_DATA_RECEIVED = struct.Struct("52xI")  # tcpi_last_data_recv in linux/tcp.h
_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received


@dataclass(frozen=True)
class Connection:
    descriptor: int
    socket: socket.socket  # a duplicate, so it stays the same connection even if the owner closes the descriptor
    local: tuple[str, int]
    peer: tuple[str, int]

    def quiet_s(self) -> float:
        """Since the kernel last received data on it."""
        return self._info(_LAST_DATA_RECEIVED) / 1000

    def received(self) -> int:
        return self._info(_BYTES_RECEIVED)

    def _info(self, field: struct.Struct) -> int:
        return int(field.unpack(self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, field.size))[0])


class Pulses:
    """A process that holds the GIL sends no message, but its gRPC library still pings."""

    def __init__(self) -> None:
        self._descriptors: dict[tuple[str, int], int] = {}

    def ages_s(self, peers: Collection[tuple[str, int]]) -> dict[tuple[str, int], float]:
        """Of those that have pinged lately."""
        with contextlib.suppress(OSError):
            if any(peer not in self._descriptors for peer in peers):
                self._descriptors = dict.fromkeys(peers, -1) | {each.peer: each.descriptor for each in connections()}
            quiet_s = {each.peer: each.quiet_s() for each in connections(self._descriptors[peer] for peer in peers)}
            for peer in peers:
                if peer not in quiet_s and self._descriptors[peer] >= 0:
                    del self._descriptors[peer]
            return {peer: age_s for peer, age_s in quiet_s.items() if age_s < 1.25 * PING_S}
        return {}


def connections(descriptors: Iterable[int] | None = None) -> Iterator[Connection]:
    """Each is valid until the next is yielded."""
    for descriptor in map(int, os.listdir("/proc/self/fd")) if descriptors is None else descriptors:
        try:
            # Only sockets are duplicated: closing a duplicate of a file would drop the process's locks on it.
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            # The type's flag keeps Python from changing the blocking mode, which duplicates share.
            probe = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=os.dup(descriptor))
        except OSError:
            continue
        with probe:
            found = None
            if probe.family in (socket.AF_INET, socket.AF_INET6):
                with contextlib.suppress(OSError):
                    host, port = probe.getpeername()[:2]
                    found = Connection(descriptor, probe, probe.getsockname()[:2], (host.removeprefix("::ffff:"), port))
            if found:
                yield found
