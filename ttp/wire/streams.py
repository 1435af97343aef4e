"""Streams of frames under asyncio: the serving end, and a calling end for controllers and relays."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from urllib.parse import unquote

import grpc

from ttp.errors import UsageError
from ttp.wire.addresses import split_address
from ttp.wire.channel import MAX_MESSAGE_BYTES, to_controller
from ttp.wire.codec import Frame, Malformed, frame, unframe
from ttp.wire.credentials import Credentials
from ttp.wire.gate import Context, Gate

log = logging.getLogger("ttp.controller")

MAX_RATE = 1000  # messages a second from one process
MAX_BURST = 20_000
_MAX_BACKLOG = 100_000  # envelopes that a peer has not read


class Excess(Exception):
    """A peer has passed a limit."""


class Allowance:
    def __init__(self, rate: int = MAX_RATE, burst: int = MAX_BURST) -> None:
        self._rate, self._burst = rate, burst
        self._left, self._since_s = float(burst), time.monotonic()

    def spend(self, sharers: int = 1) -> None:
        self._left -= 1 / (sharers or 1)
        if self._left < 0:
            now_s = time.monotonic()
            self._left, self._since_s = min(self._burst, self._left + (now_s - self._since_s) * self._rate), now_s
            if self._left < 0:
                self._left = max(self._left, -1)
                raise Excess(f"more than {self._rate} messages came in a second. Send fewer.")


class Outbox:
    """What is sent while a frame is on its way goes into the next one."""

    def __init__(self, linger_s: float = 0) -> None:
        self._linger_s = linger_s
        self.ending: tuple[grpc.StatusCode, str] | None = None
        self._envelopes: list[bytes] = []
        self._lanes: list[int] = []
        self._alive: list[int] = []
        self._news = asyncio.Event()

    def send(self, envelope: bytes, lane: int = 0) -> None:
        if len(self._envelopes) >= _MAX_BACKLOG:
            self.end(grpc.StatusCode.RESOURCE_EXHAUSTED, "messages were not read. Keep up with them.")
        elif not self.ending:
            self._envelopes.append(envelope)
            self._lanes.append(lane)
            self._news.set()

    def vouch_for(self, lanes: Sequence[int]) -> None:
        self._alive = list(lanes)
        self._news.set()

    def end(self, code: grpc.StatusCode = grpc.StatusCode.OK, reason: str = "") -> None:
        self.ending = self.ending or (code, reason)
        self._news.set()

    async def drain_into(self, write: Callable[[bytes], Any]) -> None:
        while self._envelopes or not self.ending:
            if not (self._envelopes or self._alive):
                self._news.clear()
                await self._news.wait()
                if self._linger_s:
                    await asyncio.sleep(self._linger_s)
                continue
            count, size = 0, 0
            for envelope in self._envelopes:
                if count and (size + len(envelope)) > MAX_MESSAGE_BYTES // 4:
                    break
                count, size = count + 1, size + len(envelope)
            lanes = self._lanes[:count]
            data, self._alive = frame(self._envelopes[:count], lanes if any(lanes) else (), self._alive), []
            del self._envelopes[:count], self._lanes[:count]
            await write(data)


class Stream(Outbox):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        host, port = split_address(unquote(context.peer()).partition(":")[2])
        self.address = host.removeprefix("::ffff:"), port


class Receiver(Protocol):
    def on_frame(self, frame: Frame) -> None: ...
    def on_end(self) -> None: ...


def serving(gate: Gate, role: str, accept: Callable[[Stream], Receiver]) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def read(stream: Stream, receiver: Receiver) -> None:
        try:
            while isinstance(data := await stream.context.read(), bytes) and not stream.ending:
                receiver.on_frame(unframe(data))
        except Malformed:
            reason = "a message could not be read. Install the same version of ttp everywhere."
            stream.end(grpc.StatusCode.INVALID_ARGUMENT, reason)
        except Excess as excess:
            stream.end(grpc.StatusCode.RESOURCE_EXHAUSTED, str(excess))
        except Exception:
            log.exception("a message from %s could not be handled", stream.address[0])
            stream.end(grpc.StatusCode.INTERNAL, "a message could not be handled. See the controller's log.")
        finally:
            stream.end()

    async def serve(requests: object, context: Context) -> None:
        certificate, stream = await gate.check(context, role), Stream(context)
        receiver = accept(stream)
        reader = asyncio.create_task(read(stream, receiver))
        try:
            # A write fails if the peer has gone.
            with gate.watching(certificate, stream.end), contextlib.suppress(grpc.aio.BaseError):
                await stream.drain_into(context.write)
        finally:
            reader.cancel()
            stream.end()
            receiver.on_end()
        if stream.ending and stream.ending[0] is not grpc.StatusCode.OK:
            await context.abort(*stream.ending)

    return grpc.stream_stream_rpc_method_handler(serve)


async def call(
    address: str, method: str, credentials: Credentials, role: str, outbox: Outbox, receiver: Receiver | None = None
) -> None:
    """Until either end closes it, or it breaks. `outbox.ending` then says why."""

    async def read(stream: "grpc.aio.StreamStreamCall[bytes, bytes]") -> None:
        with contextlib.suppress(grpc.RpcError, Malformed):
            while isinstance(data := await stream.read(), bytes):
                if receiver:
                    receiver.on_frame(unframe(data))

    async def write(stream: "grpc.aio.StreamStreamCall[bytes, bytes]") -> None:
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            await outbox.drain_into(stream.write)
            await stream.done_writing()

    try:
        async with grpc.aio.secure_channel(*to_controller(address, credentials.identity(role))) as channel:
            stream: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(method)()
            writer = asyncio.create_task(write(stream))
            try:
                await read(stream)
                if stream.done():
                    outbox.end(await stream.code(), await stream.details())
            finally:
                writer.cancel()
    except UsageError as error:
        outbox.end(grpc.StatusCode.UNAVAILABLE, str(error))
    finally:
        outbox.end(grpc.StatusCode.UNAVAILABLE, "the stream has ended")
        if receiver:
            receiver.on_end()
