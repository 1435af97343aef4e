"""Carries a node's ranks and launcher on one stream to each controller, and thins out heartbeats with no news."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import cast

import grpc

from ttp.core.messages import PING_S, Closed, Heartbeat, Welcome
from ttp.wire import streams
from ttp.wire.certs import PROCESSOR
from ttp.wire.channel import ATTACH, SERVER_OPTIONS, SERVICE, VIA
from ttp.wire.codec import Envelope, Frame, decode, encode, kind_of
from ttp.wire.credentials import Credentials
from ttp.wire.gate import Gate
from ttp.wire.line import Dialer
from ttp.wire.sockets import Pulses

_FLUSH_S = 0.5
_LINGER_S = 0.002  # for the other ranks' answers
FULL_EVERY = 4  # heartbeats: often enough to find stragglers


class Trunk:
    """The stream to one controller. If it breaks, so do the ranks' own, and they open others."""

    def __init__(self) -> None:
        self.outbox = streams.Outbox(_LINGER_S)
        self.lanes: dict[int, Lane] = {}
        self.numbers = itertools.count(1)
        self.heartbeat_s = PING_S  # until the controller has said
        self._rounds = itertools.count()
        self._pulses = Pulses()

    def on_frame(self, frame: Frame) -> None:
        for number, data in frame.letters:
            kind = kind_of(data)
            if kind is Welcome:
                self.heartbeat_s = cast(Welcome, decode(data).body).heartbeat_s
            if lane := self.lanes.get(number):
                lane.stream.end() if kind is Closed else lane.stream.send(data)

    async def run(self, address: str, credentials: Credentials) -> None:
        async def beat() -> None:
            while True:
                await asyncio.sleep(self.heartbeat_s)
                self._beat()

        beating = asyncio.create_task(beat())
        try:
            await streams.call(address, ATTACH, credentials, PROCESSOR, self.outbox, self)
        finally:
            beating.cancel()

    def on_end(self) -> None:
        for lane in self.lanes.values():
            lane.stream.end(*self.outbox.ending or ())

    def _beat(self) -> None:
        turn, alive, quiet = next(self._rounds), [], {}
        for number, lane in self.lanes.items():
            if lane.routine and (turn + number) % FULL_EVERY == 0:
                self.outbox.send(encode(lane.routine), number)
            elif lane.routine and not lane.spoke:
                alive.append(number)
            elif not lane.spoke:
                quiet[lane.stream.address] = number
            lane.routine, lane.spoke = None, False
        alive += [quiet[address] for address in self._pulses.ages_s(quiet) if address in quiet]
        if alive:
            self.outbox.vouch_for(alive)


class Lane:
    def __init__(self, trunk: Trunk, stream: streams.Stream) -> None:
        self.stream = stream
        self.routine: Envelope | None = None  # its latest heartbeat, if that can wait
        self.spoke = False  # since the last round
        self._trunk, self._number = trunk, next(trunk.numbers)
        self._remarkable, self._generation = True, 0
        trunk.lanes[self._number] = self

    def on_frame(self, frame: Frame) -> None:
        for _, data in frame.letters:
            envelope = decode(data)
            if not (isinstance(envelope.body, Heartbeat) and self._hold_back(envelope, envelope.body)):
                self._trunk.outbox.send(data, self._number)
                self.spoke = True

    def on_end(self) -> None:
        del self._trunk.lanes[self._number]
        self._trunk.outbox.send(encode(Envelope(Closed())), self._number)
        if not self._trunk.lanes:
            self._trunk.outbox.end()

    def _hold_back(self, envelope: Envelope, beat: Heartbeat) -> bool:
        waiting = beat.wait is not None and beat.wait.seconds >= self._trunk.heartbeat_s
        remarkable = bool(waiting or beat.probe or beat.excused_s or beat.received)
        # The first one after a remarkable one says that it is over.
        news = remarkable or self._remarkable or envelope.generation != self._generation
        self._remarkable, self._generation = remarkable, envelope.generation
        self.routine = None if news else envelope._replace(body=replace(beat, wait=None))
        return not news


@contextlib.asynccontextmanager
async def relaying(credentials: Credentials) -> AsyncIterator[Dialer]:
    """Those that use it know it by a secret of this node's own."""
    secret = secrets.token_hex(32)
    trunks: dict[str, Trunk] = {}
    tasks: set[asyncio.Task[None]] = set()

    def accept(stream: streams.Stream) -> Lane:
        address = str(dict(stream.context.invocation_metadata() or ()).get(VIA, ""))
        if address not in trunks or trunks[address].outbox.ending:
            trunk = trunks[address] = Trunk()
            task = asyncio.create_task(trunk.run(address, credentials))
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        return Lane(trunks[address], stream)

    gate, server = Gate(Credentials(secret=secret)), grpc.aio.server(options=SERVER_OPTIONS)
    handlers = {"Attach": streams.serving(gate, PROCESSOR, accept)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    port = server.add_secure_port("127.0.0.1:0", gate.for_server())
    await server.start()
    try:
        yield Dialer(Credentials(secret=secret), f"127.0.0.1:{port}")
    finally:
        await server.stop(None)
        if tasks:
            await asyncio.wait(tasks, timeout=_FLUSH_S)
        for task in list(tasks):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
