"""The `ttp-controller` command."""

import asyncio
import signal
import time
from pathlib import Path
from typing import Any

import click
import uvloop

from ttp.cli.terminal import exit_code, log_format_option, reporting_errors, say, show_logs, show_outcome
from ttp.controller.server import serve
from ttp.controller.settings import Settings, load_settings
from ttp.core.messages import PREEMPTING, Outcome, StopRequest
from ttp.errors import ControllerLost
from ttp.wire.channel import CONNECT_TIMEOUT_S


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--config", type=Path, envvar="TTP_CONFIG", metavar="FILE", help="TOML file of settings.")
@log_format_option
@click.version_option(package_name="ttp-training")
def main(config: Path | None, log_format: str, **flags: str | None) -> None:
    """Direct one training job until it ends.

    Each setting can also be given as TTP_NAME in the environment, or as name in the file.
    """
    show_logs()
    with reporting_errors():
        settings = load_settings(config, **flags)
        outcome = uvloop.run(_run(settings))
    if outcome is None:
        say("this controller has left the job")
        return
    if not (outcome.failure or outcome.stopped):
        say("the job finished")
    show_outcome(outcome, settings.run_dir)
    raise SystemExit(exit_code(outcome))


for _name, _field in Settings.model_fields.items():
    _default = ",".join(_field.default) if isinstance(_field.default, tuple) else _field.default
    _note = (
        "  [required]"
        if _field.is_required()
        else ""
        if _default in (None, 0) and _default is not False
        else f"  [default: {_default}]"
    )
    _help = f"{_field.description}{_note}"
    main.params.append(click.Option([f"--{_name.replace('_', '-')}"], metavar="VALUE", help=_help))


async def _run(settings: Settings) -> Outcome | None:
    """None if it has left the job to other controllers."""
    async with serve(settings) as controller:
        dispatcher, loop, leaving = controller.dispatcher, asyncio.get_running_loop(), asyncio.Event()

        def stop_job(number: signal.Signals) -> None:
            dispatcher.handle(StopRequest(f"the controller received {number.name}", number * (number in PREEMPTING)))

        def on_signal(number: signal.Signals) -> None:
            if number is signal.SIGINT:
                loop.remove_signal_handler(number)  # A second one ends the process.
            seat = dispatcher.seat
            if seat.job and not (number is signal.SIGTERM and len(seat.enlisted) > 1):
                stop_job(number)
            else:
                leaving.set()

        for number in (signal.SIGINT, *PREEMPTING):
            loop.add_signal_handler(number, on_signal, number)
        say(f"listening on {controller.address}; metrics at http://{controller.metrics_address}/metrics")
        say(f"status page at http://{controller.page_address}/")

        async def leave() -> None:
            await leaving.wait()
            await controller.retire()
            if controller.leads and dispatcher.seat.council.is_voter:  # No backup could take the job.
                dispatcher.seat.retiring = False
                stop_job(signal.SIGTERM)
                await asyncio.wait([dispatcher.outcome])

        async def enlist() -> None:
            await asyncio.sleep(CONNECT_TIMEOUT_S)
            failing = time.monotonic() - dispatcher.colleagues.failed_s < CONNECT_TIMEOUT_S / 2
            if settings.backup_of and failing and not dispatcher.seat.council.knows_of_leader:
                raise ControllerLost(
                    f"no controller answered at {settings.backup_of} within {CONNECT_TIMEOUT_S} s. Check that it runs "
                    f"there with the same credentials, and can reach {controller.address}. "
                    + dispatcher.colleagues.problem
                )
            await asyncio.Event().wait()

        ends: list[asyncio.Future[Any]] = [dispatcher.outcome, *map(asyncio.create_task, (leave(), enlist()))]
        done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        return dispatcher.outcome.result() if dispatcher.outcome.done() else done.pop().result()
