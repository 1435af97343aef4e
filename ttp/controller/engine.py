"""Serves operators and cluster managers."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import grpc

from ttp.core import requests
from ttp.core.events import Asked, Event, Managed, Settled
from ttp.core.incident import IncidentReport
from ttp.core.machine import Job
from ttp.core.messages import Notice, Refusal
from ttp.errors import UsageError
from ttp.storage.run_dir import RunDir
from ttp.wire import engine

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
_Context = grpc.aio.ServicerContext


class EngineService:
    def __init__(self, job: Job, run_dir: RunDir, handle: Callable[[Event], None]) -> None:
        self._job, self._run_dir, self._handle = job, run_dir, handle
        self._tickets = itertools.count(1)
        self._open: dict[int, asyncio.Future[requests.Result | Refusal]] = {}
        self._watchers: set[asyncio.Queue[requests.News | Refusal | None]] = set()

    def handlers(self) -> "grpc.GenericRpcHandler":
        handlers: dict[str, Any] = {}
        for kind, method in engine.METHODS.items():
            if kind is requests.WatchRequest:
                handlers[method.name] = grpc.unary_stream_rpc_method_handler(
                    self._watch, method.read_request, engine.write
                )
            else:
                handlers[method.name] = grpc.unary_unary_rpc_method_handler(
                    self._answer, method.read_request, engine.write
                )
        return grpc.method_handlers_generic_handler(engine.SERVICE, handlers)

    def settle(self, settled: Settled) -> None:
        if (waiting := self._open.pop(settled.ticket, None)) and not waiting.done():
            waiting.set_result(settled.answer)

    def report(self, news: requests.News | None) -> None:
        """None when the job has ended."""
        for backlog in list(self._watchers):
            if backlog.qsize() < _MAX_BACKLOG:
                backlog.put_nowait(news)
            else:
                self._watchers.remove(backlog)
                backlog.put_nowait(Refusal(f"{_MAX_BACKLOG} reports were not read. Watch again, and keep up."))

    async def _answer(self, request: Any, context: "_Context[Any, Any]") -> object:
        answer: object
        if isinstance(request, requests.StatusRequest):
            answer = self._job.status()
        elif isinstance(request, requests.IncidentsRequest):
            answer = await asyncio.to_thread(self._incidents)
        else:
            ticket = next(self._tickets)
            waiting = self._open[ticket] = asyncio.get_running_loop().create_future()
            self._handle(Asked(ticket, request))
            answer = await waiting
        if isinstance(answer, Refusal):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, answer.reason[:2000])
        return answer

    def _incidents(self) -> requests.Incidents | Refusal:
        try:
            reports, _ = self._run_dir.read_incidents()
        except UsageError as error:
            return Refusal(str(error))
        older = [replace(report, traceback="") for report in reports[:-_MAX_TRACEBACKS]]
        return requests.Incidents((*older, *reports[-_MAX_TRACEBACKS:]))

    async def _watch(self, request: requests.WatchRequest, context: "_Context[Any, Any]") -> None:
        state = self._job.state
        if request.manage and state.managed:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the job has a manager. End that one first.")
        backlog: asyncio.Queue[requests.News | Refusal | None] = asyncio.Queue()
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
            while news := await backlog.get():
                if isinstance(news, Refusal):
                    await context.abort(grpc.StatusCode.FAILED_PRECONDITION, news.reason)
                fields: dict[str, Any] = {_FIELDS[type(news)]: news}
                await context.write(requests.Report(**fields))
        finally:
            self._watchers.discard(backlog)
            if request.manage:
                self._handle(Managed(False))
