"""Runs this node's ranks under a controller until the job ends."""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace

import grpc

from ttp.agent.linux import describe_exit
from ttp.agent.pool import Pool, Worker
from ttp.agent.spec import NodeSpec
from ttp.core.messages import (
    DISCONNECTED,
    PREEMPTING,
    Absent,
    Evict,
    LauncherHello,
    Lost,
    Notice,
    Outcome,
    Promote,
    Refusal,
    Replace,
    StopRequest,
    Traced,
)
from ttp.errors import ControllerLost, TtpError, UsageError
from ttp.storage.run_dir import RunDir
from ttp.wire.channel import CLIENT_OPTIONS, CONNECT_TIMEOUT_S, LAUNCHER_METHOD, Identity, unreachable
from ttp.wire.codec import Envelope, decode, encode

_EXIT_GRACE_S = 10  # for ranks to run their own exit code once the state is saved
_TERMINATION_S = 30  # for them to act on a signal after that, as under torchrun
_TRACER_POLL_S = 0.5


class Launcher:
    def __init__(self, spec: NodeSpec, pool: Pool, say: Callable[[str, str], None]) -> None:
        self.interrupted = False
        self._spec, self._pool, self._say = spec, pool, say
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._quiet = asyncio.Event()
        self._absent: set[int] = set()
        self._failed: list[Worker] = []
        self._stop_signal = signal.SIGTERM
        self._abandoned = False  # by the controller
        self._hurry = asyncio.Event()
        pool.on_exit = self._on_exit

    async def run(self, controller: str, signals: Sequence[signal.Signals]) -> Outcome:
        spec = self._spec
        credentials = RunDir(spec.run_dir).credentials
        identity = Identity.load(credentials, "processor")
        async with grpc.aio.secure_channel(controller, identity.for_client(), CLIENT_OPTIONS) as channel:
            try:
                await asyncio.wait_for(channel.channel_ready(), CONNECT_TIMEOUT_S)
            except TimeoutError:
                raise unreachable(controller, credentials) from None
            call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(LAUNCHER_METHOD)()
            await call.write(
                encode(Envelope(LauncherHello(spec.world_size, tuple(range(spec.world_size)), spec.spares)))
            )
            answer = await _read(call)
            if answer is None:
                raise ControllerLost("the controller closed the connection. See its log for the reason.")
            if isinstance(answer, Refusal):
                raise UsageError(answer.reason)
            for number in signals:
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
            if signal.getsignal(signal.SIGTSTP) is signal.SIG_DFL:
                asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, self._suspend)
            environment = {"TTP_CONTROLLER": controller}
            work = (
                self._write(call),
                self._obey(call, environment),
                self._populate(environment),
                self._watch_tracers(),
            )
            tasks = [asyncio.create_task(job) for job in work]
            for task in tasks:
                task.add_done_callback(self._check)
            outcome = await self._outcome
            for task in tasks:
                task.cancel()
        return await self._wind_down(outcome)

    async def _populate(self, environment: dict[str, str]) -> None:
        for rank in range(self._spec.world_size):
            await self._pool.start(rank, 0, environment)
        self._quiet.set()
        await self._pool.keep_spares(environment, self._quiet)

    async def _watch_tracers(self) -> None:
        """A rank that gdb has stopped cannot say so itself."""
        known: set[int] = set()
        while True:
            await asyncio.sleep(_TRACER_POLL_S)
            traced = self._pool.traced_ranks()
            for ranks, now in ((traced, True), (known - traced, False)):
                if ranks:
                    self._send(Traced(tuple(ranks), now))
            known = traced

    def _suspend(self) -> None:
        """The ranks have sessions of their own, so Ctrl-Z would not reach them."""
        self._pool.signal_ranks(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._pool.signal_ranks(signal.SIGCONT)

    def _send(self, body: object) -> None:
        self._outbox.put_nowait(encode(Envelope(body)))

    async def _write(self, call: "grpc.aio.StreamStreamCall[bytes, bytes]") -> None:
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            while data := await self._outbox.get():
                await call.write(data)

    async def _obey(self, call: "grpc.aio.StreamStreamCall[bytes, bytes]", environment: dict[str, str]) -> None:
        while body := await _read(call):
            match body:
                case Replace(rank, incarnation, beside):
                    self._quiet.clear()
                    await self._pool.start(rank, incarnation, environment, beside=beside)
                case Promote(rank, incarnation):
                    self._pool.promote(rank, incarnation)
                case Evict(rank, incarnation, gently):
                    self._pool.evict(rank, incarnation, _EXIT_GRACE_S * gently)
                case Absent(ranks):
                    self._absent = set(ranks)
                case Notice(text, details):
                    self._say(text, details)
                    self._quiet.set()
                    self._failed.clear()
                case Outcome():
                    self._end(body)
                    return
        self._abandoned = True
        self._say("lost the controller; the job goes on unprotected", "")
        await self._pool.ranks_ended()
        self._end(Outcome())

    def _check(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, TtpError):
            self._end(Outcome(str(error)))
        elif error and not self._outcome.done():
            self._outcome.set_exception(error)

    def _end(self, outcome: Outcome) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    def _on_exit(self, worker: Worker) -> None:
        assert worker.rank is not None and worker.exit_code is not None
        lost = Lost(worker.rank, worker.incarnation, describe_exit(worker.exit_code), worker.exit_code)
        self._send(lost)
        if worker.exit_code and worker is self._pool.ranks.get(worker.rank) and worker.rank not in self._absent:
            self._failed.append(worker)
            if self._abandoned:
                self._end(Outcome(f"rank {lost.rank} {lost.cause}"))

    def _on_signal(self, number: signal.Signals) -> None:
        reason, preempting = f"the launcher received {number.name}", number in PREEMPTING
        if self.interrupted and preempting:
            return  # Schedulers repeat themselves, and end with SIGKILL.
        if self.interrupted or self._outcome.done() or self._abandoned:
            self.interrupted = True
            self._hurry.set()
            self._end(Outcome(reason, requeue=preempting))
            return
        self.interrupted, self._stop_signal = True, number
        self._say(f"{number.name}: saving and stopping; Ctrl-C now stops at once", "")
        self._pool.signal_ranks(signal.SIGCONT)  # A paused job could not save.
        self._send(StopRequest(reason, number * preempting))
        if (limit_s := self._spec.shutdown_timeout_s) is not None:
            late = Outcome(f"{reason}; nothing was saved within {limit_s:g} s (--shutdown-timeout)", requeue=preempting)
            asyncio.get_running_loop().call_later(limit_s, self._give_up, late)

    def _give_up(self, outcome: Outcome) -> None:
        self._hurry.set()
        self._end(outcome)

    async def _wind_down(self, outcome: Outcome) -> Outcome:
        culprit = self._failed[0] if self._failed else None
        if not outcome.failure:
            await self._wait_for_ranks(_TERMINATION_S if outcome.stopped else None)
            # Their exit codes come after the controller has let them go.
            culprit = None
            judged = () if outcome.stopped else sorted(self._pool.ranks.keys() - self._absent)
            for worker in (self._pool.ranks[rank] for rank in judged):
                code = -signal.SIGKILL if worker.exit_code is None else worker.exit_code
                if code < 0 and not self._abandoned:
                    self._say(f"rank {worker.rank} {describe_exit(code)} after its work was complete", "")
                elif code and not culprit:
                    culprit, outcome = worker, Outcome(f"rank {worker.rank} {describe_exit(code)}")
        else:
            if outcome.saved_step is not None:
                await self._wait_for_ranks(_EXIT_GRACE_S)
            self._pool.signal_ranks(self._stop_signal)
            await self._wait_for_ranks(self._spec.shutdown_timeout_s or _TERMINATION_S)
            for worker in self._failed:  # The controller may have ended the job on seeing the connection close.
                vague, cause = (
                    f"rank {worker.rank} {end}" for end in (DISCONNECTED, describe_exit(worker.exit_code or 0))
                )
                culprit = worker if outcome.failure == vague else culprit
                outcome = replace(outcome, failure=outcome.failure.replace(vague, cause))
        if culprit and culprit.rank is not None and not outcome.traceback and not self.interrupted:
            with contextlib.suppress(OSError, ValueError, KeyError):
                message = json.loads(self._spec.error_file(culprit.rank).read_text())["message"]
                # torch's `record` decorator writes a table here.
                text = message if isinstance(message, str) else message["extraInfo"]["py_callstack"]
                outcome = replace(outcome, traceback=text)
        return outcome

    async def _wait_for_ranks(self, timeout_s: float | None) -> None:
        waits = [asyncio.create_task(self._pool.ranks_ended()), asyncio.create_task(self._hurry.wait())]
        await asyncio.wait(waits, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()


async def _read(call: "grpc.aio.StreamStreamCall[bytes, bytes]") -> object:
    """None when the stream has ended."""
    try:
        data = await call.read()
    except grpc.RpcError:
        return None
    return decode(data).body if isinstance(data, bytes) else None
