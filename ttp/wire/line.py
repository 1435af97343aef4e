"""A stream to one controller, opened again whenever it breaks."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import grpc

from ttp.errors import UsageError
from ttp.wire.addresses import resolve, split_address
from ttp.wire.certs import PROCESSOR
from ttp.wire.channel import ATTACH, REDIAL_S, VIA, to_controller
from ttp.wire.codec import Envelope, Malformed, decode, frame, unframe
from ttp.wire.credentials import Credentials
from ttp.wire.sockets import connections

_warm: dict[tuple[str, Credentials], tuple[grpc.Channel, object]] = {}  # each with the call that makes it connect
_dialled: dict[str, set[tuple[str, int]]] = {}


@dataclass(frozen=True)
class Dialer:
    credentials: Credentials
    relay: str = ""  # that all streams go through

    def warm_up(self, address: str) -> None:
        """So that a spare does the handshake before it has a rank."""
        channel = self.channel(address)
        check: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/grpc.health.v1.Health/Check")
        _warm[self.relay or address, self.credentials] = channel, check.future(b"")

    def channel(self, address: str) -> grpc.Channel:
        address = self.relay or address
        if address not in _dialled:
            host, port = split_address(address)
            _dialled[address] = {(each, port) for each in resolve(host)}
        if warm := _warm.pop((address, self.credentials), None):
            return warm[0]
        return grpc.secure_channel(*to_controller(address, self.credentials.identity(PROCESSOR)))


class Owner(Protocol):
    def greeting(self) -> bytes: ...
    def on_envelope(self, line: "Line", envelope: Envelope) -> None: ...
    def on_broken(self, line: "Line", refusal: str) -> None: ...


class Line:
    def __init__(self, address: str, dialer: Dialer, owner: Owner) -> None:
        self.address = address
        self.problem = ""  # the latest
        self._dialer, self._owner = dialer, owner
        self._outbox: queue.SimpleQueue[bytes | threading.Event | None] = queue.SimpleQueue()
        self._beat: tuple[Callable[[], bytes | None], float] | None = None
        self._closed = threading.Event()
        self._call: Any = None
        self.thread = threading.Thread(target=self._run, name="ttp-link", daemon=True)

    def send(self, envelope: bytes) -> None:
        """It is lost if the stream breaks."""
        self._outbox.put(envelope)

    def beat_with(self, beat: Callable[[], bytes | None], every_s: float) -> None:
        self._beat = beat, every_s
        self._outbox.put(threading.Event())

    def flush(self, timeout_s: float) -> None:
        self._outbox.put(flushed := threading.Event())
        flushed.wait(timeout_s)

    def close(self, *, at_once: bool) -> None:
        self._closed.set()
        self._outbox.put(None)
        if at_once and (call := self._call):
            call.cancel()

    def _run(self) -> None:
        pause_s = 0.0
        while not self._closed.wait(pause_s):
            began_s, refusal = time.monotonic(), ""
            try:
                with self._dialer.channel(self.address) as channel:
                    self._converse(channel)
            except grpc.RpcError as error:
                self.problem = error.details() or ""
                # A certificate that has expired may have been replaced since this channel was made.
                refusal = self.problem * (error.code() is grpc.StatusCode.PERMISSION_DENIED)
                if "CERTIFICATE_VERIFY_FAILED" in self.problem and pause_s >= REDIAL_S:  # and it is no rotation
                    self.problem = refusal = (
                        f"the controller at {self.address} has other credentials than this process. "
                        "Use the job's own --run-dir, TTP_SECRET or TTP_CREDENTIALS."
                    )
            except (UsageError, Malformed) as error:
                self.problem = str(error)
            self._call = None
            self._outbox.put(None)
            if not self._closed.is_set():
                self._owner.on_broken(self, refusal)
            pause_s = 0.01 if time.monotonic() - began_s > REDIAL_S else min(REDIAL_S, 2 * pause_s + 0.01)

    def _converse(self, channel: grpc.Channel) -> None:
        self._outbox = queue.SimpleQueue()
        outbox = self._outbox
        outbox.put(self._owner.greeting())
        metadata = ((VIA, self.address),) if self._dialer.relay else ()
        method: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(ATTACH)
        self._call = call = method(self._frames(outbox), metadata=metadata)
        if self._closed.is_set():
            return
        for data in call:
            for _, envelope in unframe(data).letters:
                self.problem = ""
                self._owner.on_envelope(self, decode(envelope))

    def _frames(self, outbox: "queue.SimpleQueue[bytes | threading.Event | None]") -> Iterator[bytes]:
        last_beat_s = time.monotonic()
        while True:
            beat = self._beat
            try:
                data = outbox.get(timeout=max(0.0, last_beat_s + beat[1] - time.monotonic()) if beat else None)
            except queue.Empty:
                last_beat_s = time.monotonic()
                data = (beat and beat[0]()) or b""
            if data is None:
                return
            if isinstance(data, threading.Event):
                data.set()
            elif data:
                yield frame([data])


def _drop_sockets() -> None:
    """A forked child that kept a connection open would hide its parent's death."""
    controllers = {end for ends in _dialled.values() for end in ends}
    for connection in connections() if controllers else ():
        if connection.peer in controllers:
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, connection.descriptor, inheritable=False)
            os.close(null)


os.register_at_fork(after_in_child=_drop_sockets)
