"""Carries notes between controllers. One may be lost when a stream breaks, which the council allows for."""

import asyncio
import time
from collections.abc import Callable

import grpc

from ttp.core.messages import Note
from ttp.wire import streams
from ttp.wire.certs import CONTROLLER
from ttp.wire.channel import CONFER
from ttp.wire.codec import Envelope, Frame, Malformed, decode, encode
from ttp.wire.credentials import Credentials


class Colleagues:
    def __init__(
        self, credentials: Credentials, on_note: Callable[[Note], None], on_gone: Callable[[str], None]
    ) -> None:
        self.on_note, self.on_gone = on_note, on_gone
        self.problem = ""  # the latest
        self.failed_s = 0.0  # when that was
        self._credentials = credentials
        self._outboxes: dict[str, streams.Outbox] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def accept(self, stream: streams.Stream) -> "_Speaker":
        return _Speaker(self)

    def tell(self, address: str, note: Note) -> None:
        if address not in self._outboxes:
            self._outboxes[address] = streams.Outbox()
            self._tasks.add(task := asyncio.create_task(self._call(address)))
            task.add_done_callback(self._tasks.discard)
        self._outboxes[address].send(encode(Envelope(note)))

    async def close(self, timeout_s: float) -> None:
        for outbox in self._outboxes.values():
            outbox.end()
        if tasks := set(self._tasks):
            await asyncio.wait(tasks, timeout=timeout_s)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _call(self, address: str) -> None:
        outbox = self._outboxes[address]
        try:
            await streams.call(address, CONFER, self._credentials, CONTROLLER, outbox)
        finally:
            del self._outboxes[address]
        if outbox.ending and outbox.ending[0] is not grpc.StatusCode.OK:
            self.problem, self.failed_s = outbox.ending[1], time.monotonic()


class _Speaker:
    def __init__(self, colleagues: Colleagues) -> None:
        self._colleagues, self._name = colleagues, ""

    def on_frame(self, frame: Frame) -> None:
        for envelope in (decode(data) for _, data in frame.letters):
            if not isinstance(envelope.body, Note):
                raise Malformed("controllers send only notes")
            self._name = envelope.body.sender
            self._colleagues.on_note(envelope.body)

    def on_end(self) -> None:
        if self._name:
            self._colleagues.on_gone(self._name)
