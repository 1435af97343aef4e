"""What the commands share: how they speak, and how errors become exit codes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

from ttp.core.messages import Outcome
from ttp.errors import TtpError, UsageError
from ttp.storage.checkpoints import final_path
from ttp.storage.run_dir import RunDir


def say(text: str) -> None:
    printable = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    with contextlib.suppress(OSError):  # A closed terminal must not end the job.
        click.echo(f"ttp: {printable}", err=True)


def show_failure(outcome: Outcome, run_dir: Path) -> None:
    if outcome.traceback:
        click.echo(outcome.traceback.rstrip(), err=True)
    say(f"the job stopped: {outcome.failure}")
    if outcome.saved_step is not None:
        say(f"saved {final_path(RunDir(run_dir).checkpoints, outcome.saved_step)}")
        say(f"to resume, run again with --run-dir {run_dir}")


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except TtpError as error:
        failure = click.ClickException(str(error))
        failure.exit_code = 2 if isinstance(error, UsageError) else 1  # type: ignore[misc]
        raise failure from None
