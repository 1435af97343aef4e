"""Feeds events to the core, keeps its time, and carries out what it puts out."""

import asyncio
import contextlib
import json
import logging
import math
import time
from dataclasses import replace
from pathlib import Path

from ttp.controller.colleagues import Colleagues
from ttp.controller.engine import EngineService
from ttp.controller.founding import Founding
from ttp.controller.lookout import Lookout
from ttp.controller.switchboard import Switchboard
from ttp.core.council import Tell, address_of
from ttp.core.events import Answer, Event, Send, Settled, ToNode
from ttp.core.incident import IncidentReport
from ttp.core.machine import Job
from ttp.core.messages import (
    Absent,
    Controllers,
    Evict,
    Hello,
    LauncherHello,
    Leaderless,
    Note,
    NoteKind,
    Notice,
    Outcome,
    Plea,
    Promote,
    Replace,
    Welcome,
)
from ttp.core.requests import Offer, RankFault, Registered, StopComplete
from ttp.core.seat import Enlisted, Journal, Output, Seat, SteppedDown, TookOver
from ttp.errors import UsageError
from ttp.storage import journal
from ttp.storage.run_dir import RunDir
from ttp.wire.gate import Gate
from ttp.wire.streams import Excess

log = logging.getLogger("ttp.controller")

_MAX_NAMED = 64  # ranks


class Dispatcher:
    def __init__(self, seat: Seat, gate: Gate, run_dir: RunDir, founding: Founding | None) -> None:
        """With no `founding`, it can only be a backup."""
        self._loop = asyncio.get_running_loop()
        self.seat = seat
        self.outcome: asyncio.Future[Outcome] = self._loop.create_future()
        self.board = Switchboard(seat, self.handle, self._on_waiting)
        self.lookout = Lookout(seat, gate, run_dir, lambda: self.board.heartbeats)
        self.engine = EngineService(seat, gate, run_dir, self.handle)
        self.colleagues = Colleagues(gate.credentials, self._on_note, self._on_gone)
        self._run_dir, self._founding = run_dir, founding
        self._journal = journal.Journal(run_dir.journal)
        self._timer: asyncio.TimerHandle | None = None
        self._leading = contextlib.ExitStack()
        self._needed_nobody = False
        self._due_s = math.inf
        self._flushing = self._journal_failed = self._closed = False

    @property
    def job(self) -> Job:
        assert self.seat.job
        return self.seat.job

    def start(self) -> None:
        self._consider_founding()
        self._flush()

    def close(self) -> None:
        self.seat.adjourn()
        self._flush()
        self._closed = True
        self._leading.close()
        if self._timer:
            self._timer.cancel()

    def handle(self, event: Event) -> None:
        if not self._closed and self.seat.handle(event, time.monotonic()):
            self._flush_soon()

    def warn(self, text: str) -> None:
        self._announce(Notice(text))

    def _on_note(self, note: Note) -> None:
        if self.seat.alone:
            raise Excess("That controller is inside a one-node `ttp run`, and takes no backup.")
        run, peers = self.seat.council.run, self.board.peers.values()
        has_ranks = note.kind is NoteKind.VOLUNTEER and any(p.rank is not None and p.hello.run == run for p in peers)
        self.seat.on_note(note, time.monotonic(), has_ranks=bool(run) and has_ranks)
        self._flush()

    def _on_gone(self, controller: str) -> None:
        self.seat.on_gone(controller, time.monotonic())
        self._flush()

    def _on_waiting(self, message: Hello | LauncherHello | Plea) -> None:
        if isinstance(message, Plea):
            self.seat.on_plea(time.monotonic())
            self._flush()
        elif self._founding:
            self._founding.on_hello(self.seat, message)

    def _consider_founding(self) -> None:
        if self._founding and self._founding.undecided:
            try:
                self._founding.advance(self.seat, [peer.hello for peer in self.board.peers.values()], time.monotonic())
            except OSError as error:
                raise UsageError(
                    f"cannot write {error.filename}: {error.strerror}. Give a writable --run-dir."
                ) from None

    def _tick(self) -> None:
        self._due_s = math.inf
        try:
            self._consider_founding()
        except UsageError as error:
            self.outcome.set_exception(error)
            return
        try:
            if self.seat.job_is_due(time.monotonic()):
                self.board.feel_pulses(self.job.overdue())
            self.seat.on_tick(time.monotonic())
        finally:
            self._flush()

    def _flush_soon(self) -> None:
        """All that has come meanwhile is then stored at once."""
        if not self._flushing:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flushing = False
        if self._closed:
            return
        for output in self.seat.flush(time.monotonic(), time.time()):
            self._carry_out(output)
        deadline_s = self.seat.deadline_s
        if deadline_s < self._due_s:
            if self._timer:
                self._timer.cancel()
            self._due_s = deadline_s
            self._timer = self._loop.call_later(max(deadline_s - time.monotonic(), 0.001), self._tick)

    def _carry_out(self, output: Output) -> None:
        board = self.board
        match output:
            case Registered() | RankFault() | StopComplete() | Offer():
                self.engine.report(output)
            case Send() | ToNode() | Replace() | Promote() | Evict():
                board.route(output)
            case Answer():
                self._answer(output)
            case Tell(address, note):
                self.colleagues.tell(address, note)
            case Journal(note):
                self._store(note)
            case Absent():
                board.tell(board.launchers.values(), output)
            case Settled():
                self.engine.settle(output)
            case Notice():
                self._announce(output)
                self.engine.report(output)
            case IncidentReport():
                self.engine.report(output)
                self.lookout.on_incident(output)
                self._announce(Notice(output.line(), data=_as_data(output)))
                self._log_incident(output)
            case Outcome():
                self.engine.report(None)
                board.tell(board.launchers.values(), output)
                if not self.outcome.done():
                    self.outcome.set_result(output)
            case Controllers():
                board.tell(board.welcomed(), output)
            case Enlisted(addresses) if self.seat.job:
                with contextlib.suppress(OSError):
                    journal.Mark(self.seat.council.run, addresses).write(Path(self.job.state.checkpoints))
            case Leaderless():
                board.tell((peer for peer in board.peers.values() if peer.hello.run == self.seat.council.run), output)
            case TookOver(history) if self.seat.job:
                self._take_over(history)
            case SteppedDown():
                if not self.seat.retiring:
                    self.warn("this controller no longer leads: it has no majority, or another has taken over")
                board.step_down()
                self._leading.close()
                self.engine.on_stepping_down()

    def _answer(self, answer: Answer) -> None:
        seat, message = self.seat, answer.message
        if isinstance(message, Welcome) and seat.job:
            shared = "" if seat.alone else seat.job.state.checkpoints
            message = replace(message, run=seat.council.run, controllers=seat.controllers, shared=shared)
        peer = self.board.answer(replace(answer, message=message))
        if peer and peer.node and self._founding and seat.job and seat.job.stage == "starting":
            for text in self._founding.notices:
                self.board.tell([peer], Notice(text))

    def _take_over(self, history: tuple[IncidentReport, ...]) -> None:
        self.board.take_over()
        self.lookout.on_taking_over(history)
        if self.job.state.saving_only or self.job.state.ended:
            return
        with contextlib.suppress(OSError):
            if not self.seat.alone:
                self._leading.enter_context(self._run_dir.lead())
        with contextlib.suppress(OSError):
            addresses = {"metrics": self.lookout.metrics_address, "page": self.lookout.page_address}
            self._run_dir.announce(address=address_of(self.seat.council.me), **addresses)
        if history:
            with contextlib.suppress(UsageError):
                logged = {(each.number, each.time) for each in self._run_dir.read_incidents()[0]}
                for report in history:
                    if (report.number, report.time) not in logged:
                        self._log_incident(report)
        elif self._founding and self.seat.term == 1:
            for text in self._founding.notices:
                log.info("%s", text)

    def _store(self, update: Note) -> None:
        council = self.seat.council
        try:
            update = council.update_since(None) if self._journal.wants_whole else update
            # A restart trusts a journal that says that its writer needed nobody.
            durably, self._needed_nobody = self._needed_nobody or council.needs_nobody, council.needs_nobody
            self._journal.append(update, durably=durably)
            self._journal_failed = False
        except OSError as error:
            if not self._journal_failed:
                self._announce(Notice(f"could not write {self._run_dir.journal}: {error.strerror}; the job goes on"))
            self._journal_failed = True

    def _log_incident(self, report: IncidentReport) -> None:
        try:
            self._run_dir.log_incident(report)
        except OSError as error:
            self._announce(Notice(f"could not write {self._run_dir.incidents}: {error.strerror}"))

    def _announce(self, notice: Notice) -> None:
        log.info("%s", f"{notice.text}\n{notice.details}".rstrip(), extra={"data": notice.data})
        self.board.tell(self.board.launchers.values(), notice)


def _as_data(report: IncidentReport) -> str:
    """Every launcher gets it, so what may be long is left to the incident log."""
    brief = {name: value for name, value in vars(report).items() if name != "traceback"}
    return json.dumps({"incident": brief | {"ranks": report.ranks[:_MAX_NAMED]}})
