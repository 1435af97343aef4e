"""Feeds events to the core and carries out its commands."""

import asyncio
import contextlib
import logging
import math

from ttp.controller.metrics import Metrics
from ttp.controller.rendezvous import Rendezvous
from ttp.core.events import Answer, Event, FromRank, Pulse, Send, Tick
from ttp.core.incident import IncidentReport
from ttp.core.machine import Job
from ttp.core.messages import (
    DISCONNECTED,
    PING_S,
    Entry,
    Evict,
    Heartbeat,
    Hello,
    LauncherHello,
    Lookup,
    Lost,
    Notice,
    Outcome,
    RankMessage,
    Refusal,
    Replace,
    StopRequest,
    Traced,
    Welcome,
)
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
        self._ranks: dict[int, Peer] = {}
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
            if envelope.generation == self.job.state.generation:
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
        if peer.rank is not None and self._ranks.get(peer.rank) is peer:
            del self._ranks[peer.rank]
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
                    self._ranks[event.rank] = sender
                    sender.send(welcome, self.job.state.generation)
                case Send(ranks, generation, order):
                    for rank in self._ranks.keys() & ranks:
                        self._ranks[rank].send(order, generation)
                case Replace() | Evict():
                    self._fence(command)
                case Notice(text, details):
                    log.info("%s", f"{text}\n{details}".rstrip())
                    self._tell_launchers(command)
                case IncidentReport():
                    self._report(command)
                case Outcome():
                    self._tell_launchers(command)
                    self.outcome.set_result(command)
        deadline = self.job.deadline_s
        if deadline != (self._timer.when() if self._timer else None):
            if self._timer:
                self._timer.cancel()
            self._timer = None if deadline is None else loop.call_at(deadline, self._tick)

    def _tick(self) -> None:
        self._timer = None
        with contextlib.suppress(OSError):  # Every timeout depends on what follows.
            self._feel_pulses()
        self.handle(Tick())

    def _feel_pulses(self) -> None:
        """A rank that holds the GIL sends no message, but its gRPC library still pings."""
        overdue = [self._ranks[rank] for rank in self.job.overdue() if rank in self._ranks]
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

    def _use_store(self, rank: int, body: Entry | Lookup) -> None:
        generation = self.job.state.generation
        if self._rendezvous.generation != generation:
            self._rendezvous = Rendezvous(generation)
        store = self._rendezvous
        for asker, entries in store.put(body) if isinstance(body, Entry) else store.look_up(rank, body.keys):
            if asker in self._ranks:
                self._ranks[asker].send(entries, generation)

    def _fence(self, command: Replace | Evict) -> None:
        if old := self._ranks.pop(command.rank, None):
            old.refuse(f"the job has given up on this process, which was rank {command.rank}.")
        for launcher in self._launchers:
            if command.rank in launcher.launches:
                launcher.send(command)

    def _report(self, report: IncidentReport) -> None:
        self.metrics.record(report)
        log.info("%s", report.line())
        self._tell_launchers(Notice(report.line()))
        try:
            self._run_dir.log_incident(report)
        except OSError as error:
            self._tell_launchers(Notice(f"could not write {self._run_dir.incidents}: {error.strerror}"))

    def _tell_launchers(self, body: Notice | Outcome) -> None:
        for launcher in self._launchers:
            launcher.send(body)
