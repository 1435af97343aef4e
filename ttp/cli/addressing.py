"""What the commands that address a running job share: how they find it, and their exit codes."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ttp.cli.importing import importing
from ttp.cli.terminal import printable
from ttp.errors import ControllerLost, Refused, UsageError

if TYPE_CHECKING:
    from ttp.engine import Engine

_EXIT_CODES = {Refused: 1, UsageError: 2, ControllerLost: 3, TimeoutError: 4}
_REPORTING_TIMEOUT_S = 30


@dataclasses.dataclass(frozen=True)
class Target:
    run_dir: Path | None
    controller: str | None
    credentials: Path | None
    timeout: float | None
    as_json: bool

    def connect(self, *, only_reading: bool = False) -> "Engine":
        with importing():
            from ttp.engine import Engine

        timeout = self.timeout or (_REPORTING_TIMEOUT_S if only_reading else None)
        return Engine(self.run_dir, controller=self.controller, credentials=self.credentials, timeout=timeout)


def addressing(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command a `Target` as its first argument."""

    @click.option("--run-dir", type=Path, envvar="TTP_RUN_DIR", metavar="DIR", help="The job's run directory.")
    @click.option(
        "--controller", envvar="TTP_CONTROLLER", metavar="HOST:PORT", help="Its controller, if not that of DIR."
    )
    @click.option("--credentials", type=Path, metavar="DIR", help="Certificates, if not those of DIR.")
    @click.option(
        "--timeout", type=click.FloatRange(0, 1e7, min_open=True), metavar="SECONDS", help="How long to wait."
    )
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        target = Target(**{field.name: options.pop(field.name) for field in dataclasses.fields(Target)})
        if not (target.run_dir or target.controller):
            raise click.UsageError("no job was named. Give --run-dir, or --controller and --credentials.")
        with _reporting_failure(as_json=target.as_json):
            if target.run_dir and not target.run_dir.is_dir():
                raise UsageError(f"there is no run directory {target.run_dir}. Give the one that ttp run printed.")
            command(target, **options)

    return wrapper


def show_json(value: Any) -> None:
    click.echo(json.dumps(value, default=dataclasses.asdict))


@contextlib.contextmanager
def _reporting_failure(*, as_json: bool) -> Iterator[None]:
    try:
        yield
    except tuple(_EXIT_CODES) as error:
        if as_json:
            show_json({"ok": False, "error": str(error)})
        failure = click.ClickException(printable(str(error)))
        failure.exit_code = next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))  # type: ignore[misc]
        raise failure from None
