"""Runs the job's attempts on this node, for `ttp run`."""

import asyncio
import contextlib
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ttp.agent.pool import Pool
from ttp.agent.spec import NodeSpec
from ttp.cli.meeting import Meeting
from ttp.cli.terminal import say, show_failure, show_stop
from ttp.core.messages import REQUEUE_EXIT_CODE
from ttp.errors import UsageError


def launch(
    spec: NodeSpec,
    signals: Sequence[signal.Signals],
    meeting: Meeting,
    last_call_s: float,
    config: Path | None,
    flags: Mapping[str, str | None],
) -> int:
    """Returns the exit code. `flags` are settings for the launcher's own controller."""

    async def attempt(spec: NodeSpec) -> int | None:
        async with contextlib.AsyncExitStack() as stack:
            pool = Pool(spec) if spec.world_size else None
            if pool:
                stack.push_async_callback(pool.close)
            # Imported while the template process does the program's own imports.
            from ttp.agent.launcher import Launcher
            from ttp.cli.joining import join

            node = await stack.enter_async_context(join(spec, meeting, last_call_s, config, flags))
            spec = replace(spec, world_size=node.link.welcome.world_size)
            if pool is None:
                pool = Pool(spec)
                stack.push_async_callback(pool.close)
            try:
                spec.log_dir.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(f"cannot use {spec.log_dir}: {error.strerror}. Give a writable --log-dir.") from None
            say(f"run directory {spec.run_dir}" + f"; this is node {node.link.welcome.node}" * bool(meeting.endpoint))
            for injection in spec.injections:
                say(f"FAULT INJECTION IS ON: {injection}")
            launcher = Launcher(spec, pool, node.link, say)
            outcome = await launcher.run(signals)
            if launcher.released and node.controller:
                await node.controller.retire()
        if launcher.released:
            say("this node has left the job, which goes on")
            return REQUEUE_EXIT_CODE if outcome.requeue else 1
        if not outcome.failure:
            show_stop(outcome, spec.run_dir)
            return 0
        code = show_failure(outcome, spec.run_dir)
        return code if launcher.interrupted or outcome.requeue else None

    for restart in range(spec.max_restarts + 1):
        if restart:
            say(f"restart {restart} of {spec.max_restarts}")
        if (code := asyncio.run(attempt(replace(spec, restart_count=restart)))) is not None:
            return code
    return 1
