"""Feeds events to the core and carries out its commands."""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import replace

from ttp.controller.engine import EngineService
from ttp.controller.metrics import Metrics
from ttp.controller.rendezvous import Rendezvous
from ttp.core.events import Answer, Event, FromRank, Pulse, Send, Settled, Tick
from ttp.core.incident import IncidentReport
from ttp.core.machine import Job
from ttp.core.messages import (
    DISCONNECTED,
    PING_S,
    Absent,
    Action,
    Entry,
    Evict,
    Heartbeat,
    Hello,
    LauncherHello,
    Lookup,
    Lost,
    Notice,
    Order,
    Outcome,
    Promote,
    RankMessage,
    Refusal,
    Replace,
    StopRequest,
    Traced,
    Welcome,
)
from ttp.core.requests import Offer, RankFault, Registered, StopComplete
from ttp.storage.run_dir import RunDir
from ttp.wire.codec import Envelope, encode
from ttp.wire.sockets import connections

log = logging.getLogger("ttp.controller")

TERM = 1  # A job has one controller for its whole life.


class Peer:
    """One stream, to a rank or a launcher."""

    def __init__(self, address: tuple[str, int]) -> None:
        self.address = address
        self.outbox: asyncio.Queue[bytes | None] = asyncio.Queue()  # None ends the stream
        self.rank: int | None = None
        self.incarnation = 0
        self.launches: frozenset[int] = frozenset()

    def send(self, body: object, generation: int = 0) -> None:
        self.outbox.put_nowait(encode(Envelope(body, TERM, generation, self.incarnation)))

    def refuse(self, reason: str) -> None:
        self.send(Refusal(reason))
        self.outbox.put_nowait(None)


class Dispatcher:
    def __init__(self, job: Job, run_dir: RunDir, notices: list[str]) -> None:
        self.job = job
        self.metrics = Metrics(job)
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._run_dir = run_dir
        self._opening_notices = notices
        self.engine = EngineService(job, run_dir, self.handle)
        self._processes: dict[tuple[int, int], Peer] = {}  # by rank and incarnation
        self._holders: dict[int, int] = {}  # the incarnation that is each rank, if it is not the first
        self._launchers: list[Peer] = []
        self._rendezvous = Rendezvous(0)
        self._timer: asyncio.TimerHandle | None = None
        for text in notices:
            log.info("%s", text)

    def from_rank(self, peer: Peer, envelope: Envelope) -> None:
        body = envelope.body
        if peer.rank is None:
            if isinstance(body, Hello):
                self.handle(body, peer)
            else:
                peer.refuse("a rank's stream must open with Hello.")
        elif (envelope.term, envelope.incarnation) != (TERM, peer.incarnation):
            return
        elif isinstance(body, Entry | Lookup):
            if envelope.generation == self.job.state.generation and peer is self.holder_of(peer.rank):
                self._use_store(peer.rank, body)
        elif isinstance(body, RankMessage):
            if isinstance(body, Heartbeat):
                self.metrics.heartbeats.inc()
            self.handle(FromRank(peer.rank, peer.incarnation, envelope.generation, body))

    def from_launcher(self, peer: Peer, envelope: Envelope) -> None:
        body = envelope.body
        if isinstance(body, LauncherHello):
            self._admit_launcher(peer, body)
        elif isinstance(body, Lost | StopRequest | Traced) and peer in self._launchers:
            self.handle(body)

    def closed(self, peer: Peer) -> None:
        if peer in self._launchers:
            self._launchers.remove(peer)
        if peer.rank is not None and (peer.rank, peer.incarnation) in self._processes:
            del self._processes[peer.rank, peer.incarnation]
            self.handle(Lost(peer.rank, peer.incarnation, DISCONNECTED))

    def handle(self, event: Event, sender: Peer | None = None) -> None:
        loop = asyncio.get_running_loop()
        for command in self.job.handle(event, loop.time()):
            match command:
                case Answer(Refusal(reason)) if sender:
                    log.info("refused a process: %s", reason)
                    sender.refuse(reason)
                case Answer(Welcome() as welcome) if sender and isinstance(event, Hello):
                    sender.rank, sender.incarnation = event.rank, welcome.incarnation
                    self._processes[event.rank, welcome.incarnation] = sender
                    sender.send(welcome, self.job.state.generation)
                case Send(ranks, generation, order):
                    for peer in filter(None, map(self.holder_of, ranks)):
                        peer.send(order, generation)
                case Replace() | Promote() | Evict():
                    self._change_process(command)
                case Absent():
                    self._tell_launchers(command)
                case Settled():
                    self.engine.settle(command)
                case Registered() | RankFault() | StopComplete() | Offer():
                    self.engine.report(command)
                case Notice(text, details):
                    log.info("%s", f"{text}\n{details}".rstrip())
                    self._tell_launchers(command)
                    self.engine.report(command)
                case IncidentReport():
                    self._report(replace(command, time=time.time()))
                case Outcome():
                    self.engine.report(None)
                    self._tell_launchers(command)
                    self.outcome.set_result(command)
        deadline = self.job.deadline_s
        if deadline != (self._timer.when() if self._timer else None):
            if self._timer:
                self._timer.cancel()
            self._timer = None if deadline is None else loop.call_at(deadline, self._tick)

    def holder_of(self, rank: int) -> Peer | None:
        return self._processes.get((rank, self._holders.get(rank, 0)))

    def _tick(self) -> None:
        self._timer = None
        with contextlib.suppress(OSError):  # Every timeout depends on what follows.
            self._feel_pulses()
        self.handle(Tick())

    def _feel_pulses(self) -> None:
        """A rank that holds the GIL sends no message, but its gRPC library still pings."""
        overdue = list(filter(None, map(self.holder_of, self.job.overdue())))
        quiet_s = {
            (each.peer[0].removeprefix("::ffff:"), each.peer[1]): each.quiet_s()
            for each in (connections() if overdue else ())
        }
        for peer in overdue:
            if (age_s := quiet_s.get(peer.address, math.inf)) < 1.25 * PING_S and peer.rank is not None:
                self.handle(Pulse(peer.rank, peer.incarnation, age_s))

    def _admit_launcher(self, peer: Peer, hello: LauncherHello) -> None:
        world_size = len(self.job.state.members)
        if hello.world_size != world_size:
            peer.refuse(
                f"the launcher has world size {hello.world_size}, but the controller's is {world_size}. "
                "Make --nproc-per-node and the controller's --world-size agree."
            )
        elif any(other.launches.intersection(hello.ranks) for other in self._launchers) or self.outcome.done():
            peer.refuse("another launcher has already run these ranks. Start a controller for each run.")
        else:
            peer.launches = frozenset(hello.ranks)
            self._launchers.append(peer)
            peer.send(Welcome(0, self.job.state.policy.heartbeat_s))
            for text in self._opening_notices:
                peer.send(Notice(text))
            self.handle(hello)

    def _use_store(self, rank: int, body: Entry | Lookup) -> None:
        generation = self.job.state.generation
        if self._rendezvous.generation != generation:
            self._rendezvous = Rendezvous(generation)
        store = self._rendezvous
        for asker, entries in store.put(body) if isinstance(body, Entry) else store.look_up(rank, body.keys):
            if peer := self.holder_of(asker):
                peer.send(entries, generation)

    def _change_process(self, command: Replace | Promote | Evict) -> None:
        match command:
            case Evict(rank, incarnation, gently):
                self._fence(rank, incarnation, gently=gently)
            case Replace(rank, incarnation, beside=False):
                self._fence(rank, self._holders.get(rank, 0))
                self._holders[rank] = incarnation
            case Promote(rank, incarnation):
                self._holders[rank] = incarnation
        for launcher in self._launchers:
            if command.rank in launcher.launches:
                launcher.send(command)

    def _fence(self, rank: int, incarnation: int, *, gently: bool = False) -> None:
        old, state = self._processes.pop((rank, incarnation), None), self.job.state
        if old and gently:
            old.send(Order(state.orders + 1, (Action.EXIT,), state.policy.phase_timeout_s), state.generation)
        elif old:
            old.refuse(f"the job has given up on this process, which was rank {rank}.")

    def _report(self, report: IncidentReport) -> None:
        self.engine.report(report)
        self.metrics.record(report)
        log.info("%s", report.line())
        self._tell_launchers(Notice(report.line()))
        try:
            self._run_dir.log_incident(report)
        except OSError as error:
            self._tell_launchers(Notice(f"could not write {self._run_dir.incidents}: {error.strerror}"))

    def _tell_launchers(self, body: Notice | Absent | Outcome) -> None:
        for launcher in self._launchers:
            launcher.send(body)
