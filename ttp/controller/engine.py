"""Serves operators and cluster managers."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import grpc

from ttp.core import requests
from ttp.core.council import address_of
from ttp.core.events import Asked, Event, Managed, Settled
from ttp.core.incident import IncidentReport
from ttp.core.machine import Job
from ttp.core.messages import Notice, Refusal
from ttp.core.seat import Seat
from ttp.errors import UsageError
from ttp.storage.run_dir import RunDir
from ttp.wire import engine
from ttp.wire.certs import OPERATOR
from ttp.wire.channel import LEADER
from ttp.wire.codec import Malformed
from ttp.wire.gate import Context, Gate
from ttp.wire.streams import Allowance, Excess

_MAX_BACKLOG = 300_000  # reports; a job of the largest size makes half as many at its start
_MAX_TRACEBACKS = 100  # the newest, so that a long log fits into one message
_FIELDS = {
    requests.Registered: "registered",
    requests.RankFault: "fault",
    requests.StopComplete: "stop_complete",
    requests.Offer: "offer",
    IncidentReport: "result",
    Notice: "notice",
}
_MAX_RATE = 1000  # calls a second, from all callers
_MAX_OPEN = 1000  # requests that await their results, and watchers likewise


@dataclass(frozen=True)
class _Cut:
    code: grpc.StatusCode
    reason: str


class EngineService:
    def __init__(self, seat: Seat, gate: Gate, run_dir: RunDir, handle: Callable[[Event], None]) -> None:
        self._seat, self._gate, self._run_dir, self._handle = seat, gate, run_dir, handle
        self._allowance = Allowance(_MAX_RATE, 2 * _MAX_RATE)
        self._tickets = itertools.count(1)
        self._open: dict[int, asyncio.Future[requests.Result | Refusal | _Cut]] = {}
        self._watchers: set[asyncio.Queue[requests.News | Refusal | _Cut | None]] = set()

    def handlers(self) -> "grpc.GenericRpcHandler":
        handlers: dict[str, Any] = {}
        for kind, method in engine.METHODS.items():
            if kind is requests.WatchRequest:
                handlers[method.name] = grpc.unary_stream_rpc_method_handler(
                    partial(self._watch, method), None, engine.write
                )
            else:
                handlers[method.name] = grpc.unary_unary_rpc_method_handler(
                    partial(self._answer, method), None, engine.write
                )
        return grpc.method_handlers_generic_handler(engine.SERVICE, handlers)

    def settle(self, settled: Settled) -> None:
        if waiting := self._open.get(settled.ticket):
            _resolve(waiting, settled.answer)

    def report(self, news: requests.News | None) -> None:
        """None when the job has ended."""
        for backlog in list(self._watchers):
            if backlog.qsize() < _MAX_BACKLOG:
                backlog.put_nowait(news)
            else:
                self._watchers.remove(backlog)
                backlog.put_nowait(Refusal(f"{_MAX_BACKLOG} reports were not read. Watch again, and keep up."))

    def on_stepping_down(self) -> None:
        cut = _Cut(grpc.StatusCode.UNAVAILABLE, "this controller no longer leads.")
        for waiting in list(self._open.values()):
            _resolve(waiting, cut)
        for backlog in self._watchers:
            backlog.put_nowait(cut)

    async def _admit(self, method: engine.Method, data: bytes, context: Context) -> tuple[Job, Any, bytes]:
        certificate, job = await self._gate.check(context, OPERATOR), self._seat.job
        if job is None:
            leader = ((LEADER, address_of(self._seat.council.leader)),)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this controller does not lead.", leader)
        try:
            self._allowance.spend()
            if len(self._watchers if method.name == "Watch" else self._open) >= _MAX_OPEN and method.name != "Status":
                raise Excess(f"{_MAX_OPEN} calls are open. Wait for some of them to end.")
            return job, method.read_request(data), certificate
        except Excess as excess:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(excess))
        except Malformed:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request could not be read. Follow engine.proto.")

    async def _answer(self, method: engine.Method, data: bytes, context: Context) -> object:
        job, request, certificate = await self._admit(method, data, context)
        answer: object
        if isinstance(request, requests.StatusRequest):
            status = job.status(ranks=not request.without_ranks)
            answer = replace(status, controllers=self._seat.enlisted, term=self._seat.term)
        elif isinstance(request, requests.IncidentsRequest):
            answer = await asyncio.to_thread(self._incidents)
        else:
            ticket = next(self._tickets)
            waiting = self._open[ticket] = asyncio.get_running_loop().create_future()
            self._handle(Asked(ticket, request))
            try:
                with self._gate.watching(certificate, lambda *why: _resolve(waiting, _Cut(*why))):
                    answer = await waiting
            finally:
                self._open.pop(ticket, None)
        await _end_if_refused(answer, context)
        return answer

    def _incidents(self) -> requests.Incidents | Refusal:
        try:
            reports, _ = self._run_dir.read_incidents()
        except UsageError as error:
            return Refusal(str(error))
        older = [replace(report, traceback="") for report in reports[:-_MAX_TRACEBACKS]]
        return requests.Incidents((*older, *reports[-_MAX_TRACEBACKS:]))

    async def _watch(self, method: engine.Method, data: bytes, context: Context) -> None:
        job, request, certificate = await self._admit(method, data, context)
        state = job.state
        if request.manage and state.managed:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the job has a manager. End that one first.")
        backlog: asyncio.Queue[requests.News | Refusal | _Cut | None] = asyncio.Queue()
        for rank in state.connected():
            member = state.members[rank]
            backlog.put_nowait(requests.Registered(rank, member.host, member.pid, member.incarnation))
        if state.ended:
            backlog.put_nowait(None)
        self._watchers.add(backlog)
        if request.manage:
            self._handle(Managed(True))
        try:
            await context.send_initial_metadata((("attached", "1"),))
            with self._gate.watching(certificate, lambda *why: backlog.put_nowait(_Cut(*why))):
                while news := await backlog.get():
                    await _end_if_refused(news, context)
                    fields: dict[str, Any] = {_FIELDS[type(news)]: news}
                    await context.write(requests.Report(**fields))
        finally:
            self._watchers.discard(backlog)
            if request.manage and job is self._seat.job:
                self._handle(Managed(False))


def _resolve(waiting: "asyncio.Future[Any]", answer: object) -> None:
    if not waiting.done():
        waiting.set_result(answer)


async def _end_if_refused(answer: object, context: Context) -> None:
    if isinstance(answer, Refusal):
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, answer.reason[:2000])
    if isinstance(answer, _Cut):
        await context.abort(answer.code, answer.reason)
