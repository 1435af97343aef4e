"""Puts a launcher and its controller together, for `ttp run`."""

import asyncio
import contextlib
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ttp.agent.pool import Pool
from ttp.agent.spec import NodeSpec
from ttp.cli.terminal import say, show_failure, show_stop
from ttp.errors import UsageError


def launch(
    spec: NodeSpec,
    signals: Sequence[signal.Signals],
    controller: str | None,
    config: Path | None,
    flags: Mapping[str, str | None],
) -> int:
    """Returns the exit code. `flags` are settings for the launcher's own controller."""

    async def attempt(spec: NodeSpec) -> int | None:
        async with contextlib.AsyncExitStack() as stack:
            pool = Pool(spec)
            stack.push_async_callback(pool.close)
            # Imported while the template process does the program's own imports.
            from ttp.agent.launcher import Launcher
            from ttp.controller.server import serve
            from ttp.controller.settings import load_settings
            from ttp.wire.channel import split_address

            address = controller
            if address is None:
                settings = load_settings(config, run_dir=spec.run_dir, world_size=spec.world_size, **flags)
                address = (await stack.enter_async_context(serve(settings))).address
            split_address(address)
            try:
                spec.log_dir.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(f"cannot use {spec.log_dir}: {error.strerror}. Give a writable --log-dir.") from None
            say(f"run directory {spec.run_dir}")
            for injection in spec.injections:
                say(f"FAULT INJECTION IS ON: {injection}")
            launcher = Launcher(spec, pool, say)
            outcome = await launcher.run(address, signals)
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
