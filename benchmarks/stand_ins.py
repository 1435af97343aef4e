"""Ranks that hold no state and answer at once, each on its own connection or several on a node's.

They send what real ranks and relays send, but share their encoded messages, as one core has to play them all.
"""

import asyncio
import functools
import itertools
import time
from collections import Counter

from ttp.agent.relay import FULL_EVERY
from ttp.core.messages import (
    Action,
    Checksums,
    Closed,
    Committed,
    Entries,
    Entry,
    Heartbeat,
    Hello,
    Holdings,
    LauncherHello,
    Lookup,
    Lost,
    NodeReady,
    Order,
    PrivateCopy,
    Ready,
    Replace,
    ReplicaGroup,
    Reply,
    Roll,
    Wait,
    Welcome,
)
from ttp.core.replicas import declare
from ttp.wire import control_pb2, streams
from ttp.wire.certs import PROCESSOR
from ttp.wire.channel import ATTACH
from ttp.wire.codec import Envelope, Frame, decode, encode
from ttp.wire.credentials import Credentials

SLOTS = 50  # in a second, over which heartbeats are spread
encoded = functools.lru_cache(256)(encode)


class Crowd:
    def __init__(self, address: str, credentials: Credentials, size: int) -> None:
        self.address, self.size, self._identity = address, size, credentials.identity(PROCESSOR)
        self.ready = Ready((declare(ReplicaGroup(range(size), size)),), True, bytes(200), can_reload=True)
        self.ranks: dict[int, Rank] = {}
        self.slots: list[list[Connection]] = [[] for _ in range(SLOTS)]
        self.tokens, self.resumed = itertools.count(1), Counter[int]()
        self.step, self.broken, self.welcomed, self.stopped = 0, 0, 0, False
        self.tasks = [asyncio.create_task(self._beat())]

    def identity(self, role: str) -> object:
        return self._identity

    async def _beat(self) -> None:
        began = time.monotonic()
        for turn in itertools.count():
            await asyncio.sleep(began + turn / SLOTS - time.monotonic())
            self.step += turn % SLOTS == 0 and self.resumed[0] == self.size and not self.stopped
            for connection in self.slots[turn % SLOTS]:
                connection.beat(turn // SLOTS)


class Connection:
    def __init__(self, crowd: Crowd, *, relay: bool) -> None:
        self.crowd, self.outbox, self.lanes = crowd, streams.Outbox(), {}
        self.numbers = itertools.count(1) if relay else itertools.repeat(0)
        crowd.slots[len(crowd.tasks) % SLOTS].append(self)
        crowd.tasks.append(
            asyncio.create_task(streams.call(crowd.address, ATTACH, crowd, PROCESSOR, self.outbox, self))
        )

    def beat(self, turn: int) -> None:
        alive = []
        for lane, process in self.lanes.items():
            if process.term and (not lane or (turn + lane) % FULL_EVERY == 0):
                process.beat()
            elif process.term and not process.spoke:
                alive.append(lane)
            process.spoke = False
        if alive:
            self.outbox.vouch_for(alive)

    def on_frame(self, frame: Frame) -> None:
        for lane, data in frame.letters:
            body, term, generation, incarnation = decode(data)
            if process := self.lanes.get(lane):
                if isinstance(body, Welcome):
                    process.term, process.generation, process.incarnation = term, generation, incarnation
                    self.crowd.welcomed += 1
                process.hear(body, generation)

    def on_end(self) -> None:
        self.crowd.broken += bool(self.lanes)


class Process:
    def __init__(self, connection: Connection, hello: Hello | LauncherHello) -> None:
        self.connection, self.crowd, self.lane = connection, connection.crowd, next(connection.numbers)
        self.term = self.generation = self.incarnation = 0
        connection.lanes[self.lane] = self
        self.say(hello)

    def say(self, body: object, generation: int | None = None, extra: bytes = b"") -> None:
        envelope = Envelope(body, self.term, self.generation if generation is None else generation, self.incarnation)
        self.connection.outbox.send(encoded(envelope) + extra, self.lane)
        self.spoke = True


class Rank(Process):
    def __init__(self, connection: Connection, rank: int, node: "Node | None" = None, incarnation: int | None = None):
        crowd = connection.crowd
        self.rank, self.node, self.intact, self.order = rank, node, True, 0
        # So that no two ranks' heartbeats are alike. Protobuf merges it into the message that it follows.
        self.own = control_pb2.Envelope(heartbeat={"work_s": 1 + rank / 1e6}).SerializeToString()
        crowd.ranks[rank] = self
        super().__init__(
            connection, Hello(rank, crowd.size, f"node-{rank // 8}", 1, incarnation, token=next(crowd.tokens))
        )

    def beat(self) -> None:
        """Half of them catch the rank in a collective. A relay leaves such short waits out."""
        step = self.crowd.step
        wait = (
            Wait("allreduce", "all ranks", step, step, 0.01, 1800) if (step + self.rank) % 2 and not self.node else None
        )
        self.say(Heartbeat(step, wait, 0, 0, step, step), extra=self.own)

    def die(self) -> None:
        """Its launcher says so, or else its replacement comes by itself."""
        self.say(Closed(for_good=True))
        del self.connection.lanes[self.lane]
        if self.node:
            self.node.say(Lost(self.rank, self.incarnation, "was killed", -9))
        else:
            asyncio.get_running_loop().call_later(0.01, Rank, Connection(self.crowd, relay=False), self.rank)

    def hear(self, body: object, generation: int) -> None:
        crowd, step = self.crowd, self.crowd.step
        match body:
            case Entries():
                self.say(Reply(self.order, checksums=None if self.intact else Checksums(step, (7,))))
                self.intact = True
            case Order(actions=(Action.STOP,)):
                crowd.stopped, reply = True, control_pb2.Envelope()
                for quarter in range(4):
                    owner = (self.rank + quarter * crowd.size // 4) % crowd.size
                    reply.reply.holdings.private.add(**vars(PrivateCopy(owner, step)))
                self.say(stop_reply(body.number, step), extra=reply.SerializeToString())
            case Order(actions=(Action.RESUME,)):
                self.generation, crowd.stopped = generation, False
                crowd.resumed[generation] += 1
                self.say(Committed(step + 1))
            case Order():  # One rank's key is all that NCCL needs.
                self.order = body.number
                if self.rank == 0:
                    self.say(Entry("id", bytes(128)), generation)
                self.say(Lookup(("id",)), generation)
            case Welcome():
                self.intact = not body.replacement
                self.say(crowd.ready)


@functools.lru_cache(1)
def stop_reply(order: int, step: int) -> Reply:
    return Reply(order, holdings=Holdings((step,), reached=step + 1, checksums=(Checksums(step, (7,)),)))


class Node(Process):
    def __init__(self, connection: Connection, number: int, ranks: int) -> None:
        crowd = connection.crowd
        super().__init__(connection, LauncherHello(ranks, crowd.size, 1, f"node-{number}", token=next(crowd.tokens)))

    def beat(self) -> None:
        self.say(Heartbeat(0))

    def hear(self, body: object, generation: int) -> None:
        if isinstance(body, Welcome):
            self.say(NodeReady())
        for order in body.processes if isinstance(body, Roll) else [body] * isinstance(body, Replace):
            Rank(self.connection, order.rank, self, order.incarnation)
