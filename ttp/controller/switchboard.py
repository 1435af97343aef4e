"""The ranks and launchers that keep streams to this controller, and which of them each command is for."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from ttp.controller.rendezvous import Rendezvous
from ttp.core.events import Answer, Dropped, Event, FromNode, FromRank, Pulse, Send, ToNode
from ttp.core.messages import (
    Action,
    Closed,
    Entry,
    Evict,
    Heartbeat,
    Hello,
    LauncherHello,
    Leaderless,
    Lookup,
    NodeMessage,
    Order,
    Ping,
    Plea,
    Promote,
    RankMessage,
    Refusal,
    Replace,
    Roll,
    Welcome,
)
from ttp.core.seat import Seat
from ttp.core.store_limits import store_is_full
from ttp.core.words import GIVEN_UP
from ttp.wire.channel import MAX_LANES
from ttp.wire.codec import Envelope, Frame, Malformed, decode, encode, encode_incarnation
from ttp.wire.sockets import Pulses
from ttp.wire.streams import Allowance, Excess, Stream

log = logging.getLogger("ttp.controller")

_SIGN_OF_LIFE = Heartbeat(0)
_MAX_REMEMBERED = 1 << 18  # processes whose streams ended before this controller led


class Peer:
    """One process's lane."""

    def __init__(self, caller: "Caller", lane: int, hello: Hello | LauncherHello) -> None:
        self.caller, self.lane, self.hello = caller, lane, hello
        self.rank = hello.rank if isinstance(hello, Hello) else None
        self.allowance = Allowance()
        self.welcomed = False  # in this term
        self.node, self.incarnation = "", 0
        self.suffix = b""

    def send(self, body: bytes) -> None:
        self.caller.stream.send(body + self.suffix, self.lane)


class Caller:
    """One stream. A relay's has many lanes."""

    def __init__(self, board: "Switchboard", stream: Stream) -> None:
        self.stream = stream
        self.lanes: dict[int, Peer] = {}
        self._board, self._greeted = board, False
        self._frames, self._strays = Allowance(), Allowance()

    def on_frame(self, frame: Frame) -> None:
        board, lanes = self._board, self.lanes
        self._frames.spend(len(lanes))
        for lane, data in frame.letters:
            envelope = decode(data)
            if peer := lanes.get(lane):
                peer.allowance.spend()
                board.on_envelope(peer, envelope)
                continue
            self._strays.spend()
            if isinstance(envelope.body, Hello | LauncherHello):
                if len(lanes) >= MAX_LANES:
                    raise Excess(f"a stream may carry {MAX_LANES} processes. Open another for the rest.")
                peer = lanes[lane] = Peer(self, lane, envelope.body)
                self._greeted = True
                board.on_opened(peer)
            elif not self._greeted:  # Later, the sender may not have heard yet that a lane is closed.
                raise Malformed("a stream must open with a hello")
        if frame.alive:
            alive = [peer for peer in map(lanes.get, frame.alive[:MAX_LANES]) if peer and peer.welcomed]
            board.handle(Pulse([(peer.rank, peer.incarnation) for peer in alive if peer.rank is not None]))
            for peer in alive:
                if peer.node:
                    board.handle(FromNode(peer.node, _SIGN_OF_LIFE))

    def on_end(self) -> None:
        for peer in list(self.lanes.values()):
            self._board.on_closed(peer)


class Switchboard:
    def __init__(
        self, seat: Seat, handle: Callable[[Event], None], on_waiting: Callable[[Hello | LauncherHello | Plea], None]
    ) -> None:
        """`on_waiting` hears what comes while this controller does not lead."""
        self.handle = handle
        self.heartbeats = 0
        self.peers: dict[int, Peer] = {}  # by token
        self.launchers: dict[str, Peer] = {}  # by node
        self._seat, self._on_waiting = seat, on_waiting
        self._processes: dict[tuple[int, int], Peer] = {}  # by rank and incarnation
        self._holders: dict[int, int] = {}  # the incarnation that is each rank, if it is not the first
        self._homes: defaultdict[int, set[str]] = defaultdict(set)  # by rank: nodes that may have a process for it
        self._missed: dict[int, Dropped] = {}
        self._rendezvous = Rendezvous(0, 0)
        self._pulses = Pulses()

    def accept(self, stream: Stream) -> Caller:
        return Caller(self, stream)

    def on_opened(self, peer: Peer) -> None:
        token = peer.hello.token
        if not token:
            raise Malformed("a hello needs a token")
        if old := self.peers.get(token):  # Its last stream is dead, though it has not ended here.
            self._hang_up(old)
        self.peers[token] = peer
        self._missed.pop(token, None)
        self._greet(peer)

    def on_closed(self, peer: Peer, *, for_good: bool = False) -> None:
        self._forget(peer)
        event = Dropped(peer.hello.token, peer.rank, for_good)
        if self._seat.job:
            self.handle(event)
        elif peer.hello.run and len(self._missed) < _MAX_REMEMBERED:
            self._missed[event.token] = event

    def on_envelope(self, peer: Peer, envelope: Envelope) -> None:
        body = envelope.body
        if peer.welcomed and envelope.term == self._seat.term and envelope.incarnation == peer.incarnation:
            if peer.rank is not None and isinstance(body, RankMessage):
                self.heartbeats += isinstance(body, Heartbeat)
                self.handle(FromRank(peer.rank, peer.incarnation, envelope.generation, body))
                return
            if peer.node and isinstance(body, NodeMessage):
                self.handle(FromNode(peer.node, body))
            elif peer.rank is not None and isinstance(body, Entry | Lookup):
                self._use_store(peer, peer.rank, body, envelope.generation)
            elif isinstance(body, Ping):
                self.tell([peer], body)
        if isinstance(body, Closed):
            self.on_closed(peer, for_good=body.for_good)
        elif isinstance(body, Hello | LauncherHello):
            peer.hello = replace(peer.hello, run=body.run)
        elif isinstance(body, Plea) and peer.hello.run == self._seat.council.run:
            # One with an older term crossed the saver's first answer.
            self._greet(peer) if self._seat.saver and envelope.term == self._seat.term else self._on_waiting(body)

    def take_over(self) -> None:
        assert self._seat.job
        members = self._seat.job.state.members
        self._holders = {rank: member.incarnation for rank, member in enumerate(members)}
        # The launchers come first, so that no rank is left without a node for want of one.
        for peer in sorted(self.peers.values(), key=lambda peer: peer.rank is not None):
            self._greet(peer)
        while self._missed:
            self.handle(self._missed.popitem()[1])

    def step_down(self) -> None:
        self.tell(self.welcomed(), Leaderless())
        for peer in self.peers.values():
            peer.welcomed = False
        self._processes, self.launchers = {}, {}

    def hang_up(self) -> None:
        for peer in self.peers.values():
            peer.caller.stream.end()

    def welcomed(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if peer.welcomed]

    def holder_of(self, rank: int) -> Peer | None:
        return self._processes.get((rank, self._holders.get(rank, 0)))

    def tell(self, peers: Iterable[Peer | None], body: object, generation: int = 0) -> None:
        data = encode(Envelope(body, self._seat.term, generation))
        for peer in filter(None, peers):
            peer.send(data)

    def answer(self, answer: Answer) -> Peer | None:
        """Returns the process if it is welcome."""
        peer, message = self.peers.get(answer.token), answer.message
        if peer and isinstance(message, Welcome):
            peer.welcomed, peer.node, peer.incarnation = True, message.node, message.incarnation
            peer.hello, peer.suffix = replace(peer.hello, run=message.run), encode_incarnation(peer.incarnation)
            if peer.rank is None:
                self.launchers[peer.node] = peer
            else:
                self._processes[peer.rank, peer.incarnation] = peer
            self.tell([peer], message, answer.generation)
            return peer
        if peer and isinstance(message, Refusal):
            log.info("refused a process: %s", message.reason)
            self._refuse(peer, message.reason)
        return None

    def route(self, command: Send | ToNode | Replace | Promote | Evict) -> None:
        match command:
            case Send(ranks, generation, order):
                self.tell(map(self.holder_of, ranks), order, generation)
                return
            case ToNode(node, message):
                for process in message.processes if isinstance(message, Roll) else ():
                    self._homes[process.rank].add(node)
                self.tell([self.launchers.get(node)], message)
                return
            case Evict(rank, incarnation, gently):
                self._fence(rank, incarnation, gently=gently)
            case Replace(rank, incarnation, beside, node):
                self._homes[rank].add(node)
                if not beside:
                    self._fence(rank, self._holders.get(rank, 0))
                    self._holders[rank] = incarnation
            case Promote(rank, incarnation):
                self._holders[rank] = incarnation
        self.tell(map(self.launchers.get, self._homes[command.rank]), command)

    def feel_pulses(self, ranks: Iterable[int]) -> None:
        """A relay does this for its own ranks."""
        peers = {peer.caller.stream.address: peer for peer in map(self.holder_of, ranks) if peer and not peer.lane}
        for address, age_s in self._pulses.ages_s(peers).items():
            if (peer := peers.get(address)) and peer.rank is not None:
                self.handle(Pulse([(peer.rank, peer.incarnation)], age_s))

    def _greet(self, peer: Peer) -> None:
        if not self._seat.job:
            self._on_waiting(peer.hello)
        elif peer.hello.run in ("", self._seat.council.run):  # Another run's process may yet find its own controller.
            self.handle(peer.hello)

    def _use_store(self, peer: Peer, rank: int, body: Entry | Lookup, generation: int) -> None:
        if not self._seat.job or generation != self._seat.job.state.generation or peer is not self.holder_of(rank):
            return
        if self._rendezvous.version != (self._seat.term, generation):
            self._rendezvous = Rendezvous(self._seat.term, generation)
        store = self._rendezvous
        if isinstance(body, Entry) and not store.has_room(rank, body):
            self._refuse(peer, store_is_full(rank))
            self.handle(Dropped(peer.hello.token, rank, for_good=True))
            return
        for asker, answers in store.put(body) if isinstance(body, Entry) else store.look_up(rank, body.keys):
            if holder := self.holder_of(asker):
                for answer in answers:
                    holder.send(answer)

    def _fence(self, rank: int, incarnation: int, *, gently: bool = False) -> None:
        old, job = self._processes.pop((rank, incarnation), None), self._seat.job
        if old and job and gently:
            state = job.state
            self.tell([old], Order(state.orders + 1, (Action.EXIT,), state.policy.phase_timeout_s), state.generation)
        elif old:
            self._refuse(old, GIVEN_UP.format(rank))

    def _refuse(self, peer: Peer, reason: str) -> None:
        """The stream stays open, or the process would open another."""
        self.tell([peer], Refusal(reason, saving=self._seat.saver))
        peer.welcomed = False

    def _hang_up(self, peer: Peer) -> None:
        self._forget(peer)
        self.tell([peer], Closed()) if peer.lane else peer.caller.stream.end()

    def _forget(self, peer: Peer) -> None:
        del peer.caller.lanes[peer.lane]
        if self.peers.get(peer.hello.token) is peer:
            del self.peers[peer.hello.token]
        if self.launchers.get(peer.node) is peer:
            del self.launchers[peer.node]
        if peer.rank is not None and self._processes.get((peer.rank, peer.incarnation)) is peer:
            del self._processes[peer.rank, peer.incarnation]
