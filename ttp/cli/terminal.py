"""What the commands share: how they speak, and how errors become exit codes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

from ttp.core.messages import REQUEUE_EXIT_CODE, Outcome
from ttp.errors import TtpError, UsageError
from ttp.storage import checkpoints
from ttp.storage.run_dir import RunDir


def say(text: str, details: str = "") -> None:
    with contextlib.suppress(OSError):  # A closed terminal must not end the job.
        click.echo(f"ttp: {printable(text)}", err=True)
    _show_lines(details)


def show_failure(outcome: Outcome, run_dir: Path) -> int:
    """Returns the exit code."""
    _show_lines(outcome.traceback)
    say(f"the job stopped: {outcome.failure}")
    _show_how_to_resume(run_dir)
    return REQUEUE_EXIT_CODE if outcome.requeue else 1


def show_stop(outcome: Outcome, run_dir: Path) -> None:
    if outcome.stopped:
        say("the job stopped on request")
        _show_how_to_resume(run_dir)


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _show_how_to_resume(run_dir: Path) -> None:
    if saved := checkpoints.last_published(RunDir(run_dir).checkpoints):
        say(f"the newest checkpoint is {saved}")
        say(f"to resume, run again with --run-dir {run_dir}")


def _show_lines(text: str) -> None:
    if text:
        with contextlib.suppress(OSError):
            click.echo(text.rstrip(), err=True)


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except TtpError as error:
        failure = click.ClickException(str(error))
        failure.exit_code = 2 if isinstance(error, UsageError) else 1  # type: ignore[misc]
        raise failure from None
