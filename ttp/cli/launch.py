"""Runs the job's attempts on this node, for `ttp run`."""

import asyncio
import contextlib
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttp.agent.pool import Pool
from ttp.agent.spec import NodeSpec
from ttp.cli.berth import POLL_S, Berth
from ttp.cli.meeting import Meeting
from ttp.cli.terminal import exit_code, say, show_notice, show_outcome
from ttp.core.messages import REQUEUE_EXIT_CODE, Notice
from ttp.errors import UsageError


@dataclass(frozen=True)
class Launch:
    signals: Sequence[signal.Signals]
    meeting: Meeting
    last_call_s: float
    config: Path | None
    flags: Mapping[str, str | None]  # settings for the launcher's own controller
    berth: Berth | None

    def run(self, spec: NodeSpec) -> int:
        """Returns the exit code."""
        while (code := asyncio.run(self._attempt_unless_over(spec))) is None:
            spec = replace(spec, restart_count=spec.restart_count + 1)
            say(f"restart {spec.restart_count} of {spec.max_restarts}")
        return code

    async def _attempt_unless_over(self, spec: NodeSpec) -> int | None:
        """A node that a scheduler sends too late would wait for the others in vain."""
        begun = asyncio.Event()
        attempt = asyncio.create_task(self._attempt(spec, begun))
        while self.berth and not (await asyncio.wait([attempt], timeout=POLL_S))[0] and not begun.is_set():
            if self.berth.book.result() is not None:
                attempt.cancel()
                await asyncio.wait([attempt])
                self.berth.check()
        if self.berth and begun.is_set():
            with contextlib.suppress(UsageError):
                self.berth.book.note_begun()
        return await attempt

    async def _attempt(self, spec: NodeSpec, begun: asyncio.Event) -> int | None:
        """None if it is to start again."""
        async with contextlib.AsyncExitStack() as stack:
            pool = Pool(spec) if spec.world_size else None
            if pool:
                stack.push_async_callback(pool.close)
            # Imported while the template process does the program's own imports.
            from ttp.agent.launcher import Launcher
            from ttp.cli.joining import join

            node = await stack.enter_async_context(join(spec, self.meeting, self.last_call_s, self.config, self.flags))
            spec = replace(spec, world_size=node.link.welcome.world_size)
            if pool is None:
                pool = Pool(spec)
                stack.push_async_callback(pool.close)
            self._open(spec, node.link.welcome.node)
            if node.controller and node.controller.leads:
                say(f"status page at http://{node.controller.page_address}/")

            def speaks_for_the_job() -> bool:
                """A scheduler merges the nodes' output."""
                return not (self.berth and node.controller) or node.controller.leads

            def relay(notice: Notice) -> None:
                if speaks_for_the_job():
                    show_notice(notice)

            launcher = Launcher(spec, pool, node.link, begun, say, relay)
            outcome = await launcher.run(self.signals)
            speaks = speaks_for_the_job() or outcome != launcher.verdict
            if launcher.released and node.controller:
                await node.controller.retire()
        if launcher.released:
            say("this node has left the job, which goes on")
            return REQUEUE_EXIT_CODE if outcome.requeue else 1
        code = REQUEUE_EXIT_CODE if self.berth and outcome.wants_nodes else exit_code(outcome)
        if speaks:
            show_outcome(outcome, spec.run_dir, advise=not (self.berth and code == REQUEUE_EXIT_CODE))
        if code == 1 and not launcher.interrupted and spec.restart_count < spec.max_restarts:
            return None
        if self.berth and code == REQUEUE_EXIT_CODE:
            self.berth.book.ask_to_run_again()
        elif self.berth and (launcher.verdict or not code):  # or else only this node has failed
            self.berth.book.conclude(code)
        return code

    def _open(self, spec: NodeSpec, node: str) -> None:
        try:
            spec.log_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot use {spec.log_dir}: {error.strerror}. Give a writable --log-dir.") from None
        say(f"run directory {spec.run_dir}" + f"; this is node {node}" * bool(self.meeting.endpoint))
        for injection in spec.injections:
            say(f"FAULT INJECTION IS ON: {injection}")
