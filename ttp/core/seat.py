"""One controller's part in a job. It holds each command back until a majority has the state that led to it."""

import math
from collections import deque
from dataclasses import dataclass, replace

from ttp.core import ledger
from ttp.core.council import BEAT_S, MAX_BACKUPS, Council, Tell, address_of
from ttp.core.events import Command, Event, Tick
from ttp.core.incident import IncidentReport
from ttp.core.machine import Job
from ttp.core.messages import Controllers, Leaderless, Note, NoteKind, Notice, Outcome, Stamp

_ORDERS_PER_TERM = 1 << 32
_SAVERS_ORDERS = 1 << 62
_SAVERS_LEAD = 1000  # generations, since its ledger may be behind
_OFFER_S = 1.0
_SHUN_S = 60  # a backup that does not answer


@dataclass(frozen=True)
class TookOver:
    """`Seat.job` is new. Every process that waits on a stream is to say hello to it."""

    history: tuple[IncidentReport, ...] = ()


@dataclass(frozen=True)
class SteppedDown:
    pass


@dataclass(frozen=True)
class Enlisted:
    addresses: tuple[str, ...]


@dataclass(frozen=True)
class Journal:
    """To be stored before any later output is acted on."""

    note: Note


Output = Command | Tell | TookOver | SteppedDown | Journal | Controllers | Enlisted | Leaderless


class Seat:
    def __init__(self, me: str, silence_s: float, *, alone: bool = False) -> None:
        """If it is `alone`, the ranks end with it, so nothing is recorded."""
        self.council = Council(me, silence_s)
        self.job: Job | None = None
        self.controllers: tuple[str, ...] = ()  # to keep streams to, its own address first
        self.enlisted: tuple[str, ...] = ()  # the same, once their votes count
        self.retiring = False
        self.alone = alone
        self._by_fiat = False  # it acts with no majority: to save, or to see off a job that has ended
        self._term = 0  # in which it took the job
        self._fresh: list[Command] = []
        self._held: deque[tuple[int, list[Command]]] = deque()
        self._outputs: list[Output] = []
        self._journalled: Stamp | None = None
        self._backups: list[str] = []
        self._shunned_s: dict[str, float] = {}
        self._offer_s = self._choose_s = 0.0

    @property
    def term(self) -> int:
        return self._term

    @property
    def saver(self) -> bool:
        """It goes on making its offer, for ranks that still trusted their leader when it began."""
        return self.job is not None and self.job.state.saving_only

    @property
    def deadline_s(self) -> float:
        own_s = math.inf if self.alone or self._by_fiat else self.council.deadline_s
        own_s = self._offer_s if self.saver else own_s
        job_s = self.job.deadline_s if self.job else None
        return own_s if job_s is None else min(own_s, job_s)

    def found(self, job: Job, run: str, now_s: float) -> None:
        self.council.now_s = now_s
        self.council.found(run)
        self.job, self._term = job, self.council.term
        self._outputs.append(TookOver())
        if not self.alone:
            self.council.write(ledger.changes(job.state, job.situation()))

    def handle(self, event: Event, now_s: float) -> bool:
        """Returns whether a `flush` is due, for a command or for an earlier deadline."""
        if self.job is None:
            return False
        self._fresh += self.job.handle(event, now_s)
        return bool(self._fresh) or self.job.stirred

    def job_is_due(self, now_s: float) -> bool:
        return self.job is not None and (due_s := self.job.deadline_s) is not None and now_s >= due_s

    def on_note(self, note: Note, now_s: float, *, has_ranks: bool = False) -> None:
        self.council.now_s = now_s
        council = self.council
        if note.kind is NoteKind.VOLUNTEER and has_ranks and (self._by_fiat or not council.leader):
            council.warn_off(note.sender)
        if self._by_fiat:
            return
        if note.kind is not NoteKind.ADJOURNMENT:
            council.on_note(note)
            self._follow_council(now_s)
        elif not self.job and note.run == council.run and note.stamp == council.stamp:
            self._by_fiat = True  # For any process that the leader could not tell.
            self._take_over(now_s, note.term + 1)

    def adjourn(self) -> None:
        """As it shuts down."""
        council = self.council
        if (
            self.job
            and self.job.state.ended
            and council.leading
            and not any(Outcome in map(type, held) for _, held in self._held)
        ):
            council.adjourn()

    def on_gone(self, controller: str, now_s: float) -> None:
        self.council.now_s = now_s
        self.council.on_gone(controller)
        self._follow_council(now_s)

    def on_tick(self, now_s: float) -> None:
        council = self.council
        council.now_s = now_s
        if not (self._by_fiat or self.alone):
            council.on_tick()
            self._follow_council(now_s)
        if self.job_is_due(now_s):
            self.handle(Tick(), now_s)
        if now_s >= self._offer_s and (self.saver or (self._could_save and now_s >= council.led_s + _OFFER_S)):
            self._offer_s = now_s + _OFFER_S
            self._outputs.append(Leaderless())

    def on_plea(self, now_s: float) -> None:
        if self._could_save:
            self._by_fiat = True
            self._take_over(now_s, self.council.term + 1, saving=True)

    def flush(self, now_s: float, wall_s: float = 0) -> list[Output]:
        """After any number of the other calls."""
        council, job = self.council, self.job
        council.now_s = now_s
        fresh = [replace(each, time=wall_s) if isinstance(each, IncidentReport) else each for each in self._fresh]
        self._fresh = []
        if job and (self.alone or self._by_fiat):
            self._outputs += fresh
        elif job:
            if fresh:
                entries = ledger.changes(job.state, job.situation())
                for report in fresh:
                    if isinstance(report, IncidentReport):
                        entries |= ledger.record(report)
                news = {key: value for key, value in entries.items() if council.entries.get(key) != value}
                self._held.append((council.write(news), fresh))
            self._appoint(job, now_s)
        if self.job and council.leading and not self.alone:
            if self._journalled != council.stamp:
                self._outputs.append(Journal(council.update_since(self._journalled)))
                self._journalled = council.stamp
            self._name_controllers()
            while self._held and self._held[0][0] <= council.committed:
                self._outputs += self._held.popleft()[1]
        outputs, self._outputs = [*self._outputs, *council.outbox], []
        council.outbox.clear()
        return outputs

    @property
    def _could_save(self) -> bool:
        council = self.council
        return not (self.job or council.leader) and bool(council.voters) and "shape" in council.entries

    def _follow_council(self, now_s: float) -> None:
        council = self.council
        if self.job and not self._by_fiat and (not council.leading or council.term != self._term):
            self.job, self._fresh, self._journalled, self.controllers = None, [], None, ()
            self.enlisted = ()
            self._held.clear()
            self._outputs.append(SteppedDown())
        if not self.job and council.leading:
            job = self._take_over(now_s, council.term)
            job.state.notify(f"the controller at {address_of(council.me)} has taken over, in term {council.term}")

    def _take_over(self, now_s: float, term: int, *, saving: bool = False) -> Job:
        council = self.council
        state, situation = ledger.restore(council.entries)
        state.now_s += max(0.0, now_s - council.written_s)
        leaderless_s = 0 if self._by_fiat else council.leaderless_s
        state.orders = term * _ORDERS_PER_TERM
        if saving:
            state.saving_only, state.orders = True, _SAVERS_ORDERS
            state.generation += _SAVERS_LEAD
            # Another side of a partition may be writing checkpoints too.
            state.checkpoints += f"/term-{term}-{council.me.rpartition('/')[2]}"
            state.saved, state.unconfirmed = [], set()
        self.job, self._term = Job.take_over(state, situation, now_s, leaderless_s), term
        self._backups, self._choose_s = [name for name in council.voters if name != council.me], 0.0
        self._outputs.append(TookOver(tuple(ledger.history(council.entries))))
        self.handle(Tick(), now_s)
        return self.job

    def _appoint(self, job: Job, now_s: float) -> None:
        if job.state.ended:
            return
        if now_s >= self._choose_s:
            self._choose_s, self._backups = now_s + BEAT_S / 2, self._choose_backups(job, now_s)
        self.council.appoint(self._backups, retiring=self.retiring)
        self._follow_council(now_s)

    def _choose_backups(self, job: Job, now_s: float) -> list[str]:
        """Every daemon that volunteers, and launchers to make up the number: on other hosts, if there are any."""
        council, nodes = self.council, job.state.nodes
        self._shunned_s = {name: until_s for name, until_s in self._shunned_s.items() if until_s > now_s}
        self._shunned_s |= {name: now_s + _SHUN_S for name in self._backups if not council.hears(name)}
        council.volunteers = {n: s for n, s in council.volunteers.items() if now_s - s < council.silence_s}
        inside = {node.controller: name for name, node in nodes.all.items() if node.controller}
        for name in self._shunned_s.keys() & council.volunteers.keys():
            if council.hears(name):
                del self._shunned_s[name]
        barred = {council.me, *self._shunned_s}
        daemons = [name for name in (*self._backups, *council.volunteers) if name not in inside]
        chosen = [name for name in dict.fromkeys(daemons) if name not in barred][:MAX_BACKUPS]
        able = [
            name
            for name, node in inside.items()
            if name not in barred
            and not nodes.all[node].leaving
            and (name in self._backups or nodes.usable(node, job.state.now_s))
        ]
        for _ in range(job.state.policy.backups + self.retiring - len(chosen)):
            hosts = {_host(name) for name in (council.me, *chosen)}
            if best := min(able, key=lambda name: (_host(name) in hosts, name not in self._backups), default=None):
                able.remove(best)
                chosen.append(best)
        nodes.irreplaceable = "" if chosen else inside.get(council.me, "")
        return chosen

    def _name_controllers(self) -> None:
        council = self.council
        names = dict.fromkeys((council.me, *council.voters, *council.outgoing))
        addresses = tuple(dict.fromkeys(map(address_of, names)))
        if set(addresses) != set(self.controllers):
            self.controllers = addresses
            self._outputs.append(Controllers(addresses))
        if council.voters_agreed and set(addresses) != set(self.enlisted):
            if len(self.enlisted) > 1 or len(addresses) > 1:
                backups = ", ".join(addresses[1:]) or "none"
                caveat = "; with one, a lost leader means a save and not a takeover" * (len(addresses) == 2)
                self._outputs.append(Notice(f"backup controllers: {backups}{caveat}"))
            self.enlisted = addresses
            self._outputs.append(Enlisted(addresses))


def _host(controller: str) -> str:
    return address_of(controller).rpartition(":")[0]
