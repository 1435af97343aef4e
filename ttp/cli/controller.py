"""The `ttp-controller` command."""

import asyncio
import logging
import signal
from pathlib import Path

import click

from ttp.cli.terminal import reporting_errors, say, show_failure, show_stop
from ttp.controller.server import serve
from ttp.controller.settings import Settings, load_settings
from ttp.core.messages import PREEMPTING, Outcome, StopRequest


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--config", type=Path, envvar="TTP_CONFIG", metavar="FILE", help="TOML file of settings.")
@click.version_option(package_name="ttp-training")
def main(config: Path | None, **flags: str | None) -> None:
    """Direct one training job until it ends.

    Each setting can also be given as TTP_NAME in the environment, or as name in the file.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s ttp: %(message)s")
    with reporting_errors():
        settings = load_settings(config, **flags)
        outcome = asyncio.run(_run(settings))
    if outcome.failure:
        raise SystemExit(show_failure(outcome, settings.run_dir))
    show_stop(outcome, settings.run_dir) if outcome.stopped else say("the job finished")


for _name, _field in Settings.model_fields.items():
    _default = ",".join(_field.default) if isinstance(_field.default, tuple) else _field.default
    _note = "  [required]" if _field.is_required() else "" if _default is None else f"  [default: {_default}]"
    _help = f"{_field.description}{_note}"
    main.params.append(click.Option([f"--{_name.replace('_', '-')}"], metavar="VALUE", help=_help))


async def _run(settings: Settings) -> Outcome:
    async with serve(settings) as controller:
        dispatcher, loop = controller.dispatcher, asyncio.get_running_loop()

        def on_signal(number: signal.Signals) -> None:
            if number is signal.SIGINT:
                loop.remove_signal_handler(number)  # A second one ends the process.
            dispatcher.handle(StopRequest(f"the controller received {number.name}", number * (number in PREEMPTING)))

        for number in (signal.SIGINT, *PREEMPTING):
            loop.add_signal_handler(number, on_signal, number)
        say(f"listening on {controller.address}; metrics at http://{controller.metrics_address}/metrics")
        return await dispatcher.outcome
