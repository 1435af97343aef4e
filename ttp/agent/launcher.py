"""Runs this node's ranks under a controller until the job ends."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ttp.agent.linux import describe_exit
from ttp.agent.pool import Pool, Worker
from ttp.agent.spec import NodeSpec
from ttp.core.messages import (
    DISCONNECTED,
    PREEMPTING,
    Absent,
    Evict,
    Heartbeat,
    Lost,
    NodeReady,
    Notice,
    Outcome,
    Promote,
    Refusal,
    Release,
    Replace,
    Roll,
    StopRequest,
    Traced,
)
from ttp.errors import TtpError
from ttp.storage.run_dir import read_traceback
from ttp.wire.uplink import Listener, Uplink

_EXIT_GRACE_S = 10  # for ranks to run their own exit code once the state is saved
_TERMINATION_S = 30  # for them to act on a signal after that, as under torchrun
_POLL_S = 0.5
_QUIET_POLLS = 6  # for a takeover


class Launcher:
    def __init__(
        self,
        spec: NodeSpec,
        pool: Pool,
        link: Uplink,
        begun: asyncio.Event,
        say: Callable[[str], None],
        relay: Callable[[Notice], None],
    ) -> None:
        """It sets `begun` once the job has given this node its place."""
        self.interrupted = False
        self.verdict: Outcome | None = None  # the controller's, on the whole job
        self.released = False  # so the job goes on elsewhere
        self._spec, self._pool, self._link, self._say, self._relay = spec, pool, link, say, relay
        self._inbox: asyncio.Queue[object] = asyncio.Queue()
        self._outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._quiet, self._begun = asyncio.Event(), begun
        self._absent: set[int] = set()
        self._failed: list[Worker] = []
        self._newest: dict[int, int] = {}  # by rank: the last incarnation that was started here
        self._exits: dict[tuple[int, int], Lost] = {}  # that the controller may not have heard of
        self._stop_signal = signal.SIGTERM
        self._abandoned = False  # by the controller
        self._hurry = asyncio.Event()
        pool.on_exit = self._on_exit

    async def run(self, signals: Sequence[signal.Signals]) -> Outcome:
        loop = asyncio.get_running_loop()
        for number in signals:
            loop.add_signal_handler(number, self._on_signal, number)
        if signal.getsignal(signal.SIGTSTP) is signal.SIG_DFL:
            loop.add_signal_handler(signal.SIGTSTP, self._suspend)
        self._link.listen(
            Listener(
                receive=lambda envelope: _post(loop, self._inbox.put_nowait, envelope.body),
                beat=lambda: (Heartbeat(0), 0),
                on_absence=lambda absent: _post(loop, self._on_absence, absent),
            )
        )
        self._link.send(NodeReady())
        tasks = [
            asyncio.create_task(job)
            for job in (self._obey(), self._keep_spares(), self._watch_tracers(), self._watch_link())
        ]
        for task in tasks:
            task.add_done_callback(self._check)
        outcome = await self._outcome
        for task in tasks:
            task.cancel()
        return await self._wind_down(outcome)

    def _environment(self) -> dict[str, str]:
        dialer = self._link.dialer
        relay = {"TTP_RELAY": dialer.relay, "TTP_RELAY_SECRET": dialer.credentials.secret} if dialer.relay else {}
        return {"TTP_CONTROLLER": ",".join(self._link.controllers), **relay}

    async def _keep_spares(self) -> None:
        try:
            await asyncio.wait_for(self._begun.wait(), self._spec.join_timeout_s)
        except TimeoutError:
            raise TtpError(
                f"not all nodes came within {self._spec.join_timeout_s:g} s. Start `ttp run` on each, "
                "or raise --rdzv-conf join_timeout."
            ) from None
        await self._pool.keep_spares(self._environment, self._quiet)

    async def _watch_tracers(self) -> None:
        """A rank that gdb has stopped cannot say so itself."""
        known: set[int] = set()
        while True:
            await asyncio.sleep(_POLL_S)
            traced = self._pool.traced_ranks()
            for ranks, now in ((traced, True), (known - traced, False)):
                if ranks:
                    self._link.send(Traced(tuple(ranks), now))
            known = traced

    async def _watch_link(self) -> None:
        polls = 0
        while True:
            await asyncio.sleep(_POLL_S)
            polls = 0 if self._link.has_leader else polls + 1
            if polls == _QUIET_POLLS:
                why = f" ({self._link.problem})" * bool(self._link.problem)
                self._say(f"no leading controller can be reached{why}. Until one can, no fault is repaired")

    def _suspend(self) -> None:
        """The ranks have sessions of their own, so Ctrl-Z would not reach them."""
        self._pool.signal_ranks(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._pool.signal_ranks(signal.SIGCONT)

    async def _obey(self) -> None:
        while True:
            match body := await self._inbox.get():
                case Replace(rank, _, beside, node) if node != self._link.welcome.node:
                    if not beside:
                        self._pool.vacate(rank)
                case Replace():
                    if not body.beside:
                        self._quiet.clear()
                    await self._start(body)
                case Roll(processes):
                    await self._answer_roll(processes)
                case Promote(rank, incarnation):
                    self._pool.promote(rank, incarnation)
                case Evict(rank, incarnation, gently):
                    self._pool.evict(rank, incarnation, _EXIT_GRACE_S * gently)
                case Absent(ranks):
                    self._absent = set(ranks)
                case Notice():
                    self._relay(body)
                    self._quiet.set()
                    self._failed.clear()
                case Release():
                    self.released = True
                    self._end(Outcome("this node was told to stop", requeue=self._stop_signal in PREEMPTING))
                case Refusal(reason):
                    self._end(Outcome(reason))
                case Outcome():
                    self.verdict = body
                    self._end(body)

    async def _start(self, order: Replace) -> None:
        if order.incarnation > self._newest.get(order.rank, -1):
            self._newest[order.rank] = order.incarnation
            await self._pool.start(order, self._environment())

    async def _answer_roll(self, processes: Sequence[Replace]) -> None:
        wanted = {(each.rank, each.incarnation) for each in processes}
        self._pool.keep_only(wanted)
        self._exits = {key: lost for key, lost in self._exits.items() if key in wanted}
        for lost in self._exits.values():
            self._link.send(lost)
        for order in sorted(processes, key=lambda each: each.incarnation):
            if not order.beside:
                self._pool.promote(order.rank, order.incarnation)
            await self._start(order)
        self._begun.set()
        self._quiet.set()

    def _on_absence(self, absent: bool) -> None:
        self._abandoned = absent
        if absent:
            seconds = self._link.welcome.controller_timeout_s
            self._say(f"there has been no controller for {seconds:g} s; the job goes on unprotected")
            self._judge_alone()

    def _judge_alone(self) -> None:
        workers = self._pool.ranks.values()
        if failed := next((worker for worker in self._failed if worker in workers), None):
            self._end(Outcome(f"rank {failed.rank} {describe_exit(failed.exit_code or 0)}, with no controller"))
        elif all(worker.exit_code is not None for worker in workers):
            self._end(Outcome("" if workers else "the job's controller is gone"))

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
        self._link.send(lost)
        self._exits[lost.rank, lost.incarnation] = lost
        if worker.exit_code and worker is self._pool.ranks.get(worker.rank) and worker.rank not in self._absent:
            self._failed.append(worker)
        if self._abandoned:
            self._judge_alone()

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
        many = self._spec.world_size > self._spec.ranks or not self._pool.ranks
        plan = "leaving the job, which is saved if it cannot go on" if many and preempting else "saving and stopping"
        self._say(f"{number.name}: {plan}" + "; Ctrl-C now stops at once" * (not preempting or sys.stderr.isatty()))
        self._pool.signal_ranks(signal.SIGCONT)  # A paused job could not save.
        self._link.send(StopRequest(reason, number * preempting))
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
                    self._say(f"rank {worker.rank} {describe_exit(code)} after its work was complete")
                elif code and not culprit:
                    culprit, outcome = worker, replace(outcome, failure=f"rank {worker.rank} {describe_exit(code)}")
        else:
            if outcome.saved_step is not None or self.released:
                await self._wait_for_ranks(_EXIT_GRACE_S)
            # Nobody has said which processes lack the job's state, and those must not run the script's `finally`.
            holders = () if self._hurry.is_set() else self._pool.ranks.values()
            self._pool.evict_all_but(holders)
            self._pool.signal_ranks(self._stop_signal)
            await self._wait_for_ranks(self._spec.shutdown_timeout_s or _TERMINATION_S)
            for worker in self._failed:  # The controller may have ended the job on seeing the connection close.
                vague, cause = (
                    f"rank {worker.rank} {end}" for end in (DISCONNECTED, describe_exit(worker.exit_code or 0))
                )
                culprit = worker if outcome.failure == vague else culprit
                outcome = replace(outcome, failure=outcome.failure.replace(vague, cause))
        if culprit and culprit.rank is not None and not outcome.traceback and not self.interrupted:
            outcome = replace(outcome, traceback=read_traceback(self._spec.error_file(culprit.rank)))
        return outcome

    async def _wait_for_ranks(self, timeout_s: float | None) -> None:
        waits = [asyncio.create_task(self._pool.ranks_ended()), asyncio.create_task(self._hurry.wait())]
        await asyncio.wait(waits, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()


def _post(loop: asyncio.AbstractEventLoop, function: Callable[[Any], object], argument: object) -> None:
    with contextlib.suppress(RuntimeError):  # The launcher has ended.
        loop.call_soon_threadsafe(function, argument)
