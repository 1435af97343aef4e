"""The `ttp logs` command."""

import collections
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import click

from ttp.cli.terminal import reporting_errors
from ttp.core.words import name_ranks
from ttp.errors import UsageError
from ttp.storage.run_dir import RunDir, read_traceback

_RANK = "rank"


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print an object for each line."),
        click.option("--tail", type=click.IntRange(0, 10**9), metavar="N", help="Only the last lines of each."),
        click.option("--role", "roles", multiple=True, metavar="NAME", help="Only this side role. May be repeated."),
        click.option("--rank", "ranks", type=int, multiple=True, metavar="N", help="Only this rank. May be repeated."),
    ):
        command = option(command)
    return command


@click.command()
@click.option(
    "--run-dir", type=Path, envvar="TTP_RUN_DIR", required=True, metavar="DIR", help="The job's run directory."
)
@selecting
def logs(run_dir: Path, ranks: tuple[int, ...], roles: tuple[str, ...], tail: int | None, as_json: bool) -> None:
    """Print the output of all ranks and side roles, dead ones too."""
    with reporting_errors():
        show_logs(run_dir, ranks, roles, tail, as_json=as_json)


def show_logs(
    run_dir: Path, ranks: Collection[int], roles: Collection[str], tail: int | None, *, as_json: bool
) -> None:
    directory = RunDir(run_dir).logs
    matches = (re.fullmatch(r"(.+)-([0-9]+)\.(?:log|error\.json)", path.name) for path in directory.glob("*"))
    found = {(match[1], int(match[2])) for match in matches if match}
    chosen = [
        each for each in found if not (ranks or roles) or each[0] in roles or (each[0] == _RANK and each[1] in ranks)
    ]
    if found and not chosen:
        have = [name_ranks(numbers)] if (numbers := [index for role, index in found if role == _RANK]) else []
        have += sorted({role for role, _ in found} - {_RANK})
        raise UsageError(f"{directory} has no such log. Choose from {', '.join(have)}.")
    if not chosen:
        raise UsageError(f"{directory} has no logs. Check the run directory, or wait until the job has printed.")
    for role, index in sorted(chosen, key=lambda each: (each[0] != _RANK, each)):
        lines = _lines(directory / f"{role}-{index}.log")
        for line in lines if tail is None else collections.deque(lines, tail):
            text = (
                json.dumps({"role": role, "index": index, "message": line}) if as_json else f"[{role} {index}] {line}"
            )
            sys.stdout.write(f"{text}\n")


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(errors="backslashreplace") as log:
            yield from (line.removesuffix("\n") for line in log)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Make it readable.") from None
    yield from read_traceback(path.with_suffix(".error.json")).splitlines()
