"""Finds this process's TCP connections, for libraries that do not expose their own."""

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass

_LAST_DATA_RECEIVED = struct.Struct("52xI")  # tcpi_last_data_recv in linux/tcp.h


@dataclass(frozen=True)
class Connection:
    descriptor: int
    socket: socket.socket  # a duplicate, so it stays the same connection even if the owner closes the descriptor
    local: tuple[str, int]
    peer: tuple[str, int]

    def quiet_s(self) -> float:
        """Since the kernel last received data on it."""
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
        return float(_LAST_DATA_RECEIVED.unpack(info)[0]) / 1000


def connections() -> Iterator[Connection]:
    """Each is valid until the next is yielded."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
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
                    found = Connection(descriptor, probe, probe.getsockname()[:2], probe.getpeername()[:2])
            if found:
                yield found
