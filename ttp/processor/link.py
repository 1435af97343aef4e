"""The rank's one stream to the controller."""

import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc

from ttp.core.messages import Heartbeat, Hello, Refusal, Welcome
from ttp.errors import ControllerLost, UsageError
from ttp.wire.channel import CLIENT_OPTIONS, CONNECT_TIMEOUT_S, RANK_METHOD, Identity, split_address, unreachable
from ttp.wire.codec import Envelope, decode, encode
from ttp.wire.sockets import connections

_FLUSH_S = 0.5  # in case the controller is gone


class Channel:
    def __init__(self, address: str, credentials: Path) -> None:
        _, port = split_address(address)
        self.grpc = grpc.secure_channel(address, Identity.load(credentials, "processor").for_client(), CLIENT_OPTIONS)
        try:
            grpc.channel_ready_future(self.grpc).result(CONNECT_TIMEOUT_S)
        except grpc.FutureTimeoutError:
            raise unreachable(address, credentials) from None
        self.local_host = "127.0.0.1"
        self._sockets: dict[int, int] = {}
        for connection in connections():
            if connection.peer[1] == port:
                self.local_host = connection.local[0].removeprefix("::ffff:")
                self._sockets[connection.descriptor] = os.fstat(connection.socket.fileno()).st_ino
        os.register_at_fork(after_in_child=self._drop_sockets)

    def _drop_sockets(self) -> None:
        """A forked child that kept the connection open would hide its parent's death."""
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor, inode in self._sockets.items():
            if os.path.exists(f"/proc/self/fd/{descriptor}") and os.fstat(descriptor).st_ino == inode:
                os.dup2(null, descriptor, inheritable=False)
        os.close(null)


@functools.cache
def connect(address: str, credentials: Path) -> Channel:
    """Cached, so that a spare can do the handshake before it has a rank."""
    return Channel(address, credentials)


class Link:
    def __init__(self, channel: Channel, hello: Hello) -> None:
        self._outbox: queue.SimpleQueue[bytes | threading.Event | None] = queue.SimpleQueue()
        self._hello = encode(Envelope(hello))
        self._beat: Callable[[], tuple[Heartbeat, int]] | None = None
        self._listening = threading.Event()
        self._term = self._incarnation = 0
        method: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.grpc.stream_stream(RANK_METHOD)
        self._responses = method(self._requests())
        first = self._next()
        if first is None or not isinstance(first.body, Welcome):
            self.close()
            del self._responses  # Its finaliser takes a lock, which at the interpreter's end a dead thread may hold.
            if first and isinstance(first.body, Refusal):
                raise UsageError(first.body.reason)
            raise ControllerLost("the controller closed the connection. See its log for the reason.")
        self.welcome, self.first_generation = first.body, first.generation
        self._term, self._incarnation = first.term, first.incarnation

    def listen(
        self, receive: Callable[[Envelope | None], None], beat: Callable[[], tuple[Heartbeat, int]]
    ) -> threading.Thread:
        """Calls `receive` on a thread of its own, and last of all with None. `beat` gives a generation too."""
        self._beat = beat
        self._listening.set()

        def read() -> None:
            while envelope := self._next():
                if (envelope.term, envelope.incarnation) == (self._term, self._incarnation):
                    receive(envelope)
            self.close()
            receive(None)

        thread = threading.Thread(target=read, name="ttp-link", daemon=True)
        thread.start()
        return thread

    def send(self, body: object, generation: int) -> None:
        self._outbox.put(self._encode(body, generation))

    def flush(self) -> None:
        """Waits until gRPC has what was sent so far, as the thread that hands it over needs the GIL."""
        self._outbox.put(flushed := threading.Event())
        flushed.wait(_FLUSH_S)

    def close(self) -> None:
        self._outbox.put(None)
        self._listening.set()

    def _encode(self, body: object, generation: int) -> bytes:
        return encode(Envelope(body, self._term, generation, self._incarnation))

    def _next(self) -> Envelope | None:
        try:
            return decode(next(self._responses))
        except (StopIteration, grpc.RpcError):
            return None

    def _requests(self) -> Iterator[bytes]:
        yield self._hello
        self._listening.wait()
        due_s = time.monotonic() + (self.welcome.heartbeat_s if self._beat else 0)
        while self._beat:
            try:
                data = self._outbox.get(timeout=max(0.0, due_s - time.monotonic()))
            except queue.Empty:
                data, due_s = self._encode(*self._beat()), time.monotonic() + self.welcome.heartbeat_s
            if data is None:
                return
            if isinstance(data, bytes):
                yield data
            else:
                data.set()
