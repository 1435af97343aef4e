"""The commands that steer a running job. Each waits for its result."""

import time
from typing import TYPE_CHECKING

import click

from ttp.cli.addressing import Target, addressing, show_json
from ttp.cli.terminal import printable
from ttp.core.strategies import STRATEGY_NAMES, allowed_strategies
from ttp.storage.run_dir import RunDir

if TYPE_CHECKING:
    from ttp.engine import Result

_RELEASE_S = 60  # for a stopped job to let go of its run directory


def _show(target: Target, result: "Result") -> None:
    show_json({"ok": True, **vars(result)}) if target.as_json else click.echo(printable(result.text))


def _seconds(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    from ttp.controller import quantities

    try:
        seconds = None if text is None else float(str(quantities.seconds(text)))
    except ValueError:
        seconds = 0
    if seconds is not None and not seconds > 0:
        raise click.BadParameter("give seconds, or a time such as 90s, 10m or 2h.")
    return seconds


@click.command()
@click.option("--for", "limit", callback=_seconds, metavar="TIME", help="Continue by itself after this, such as 10m.")
@addressing
def pause(target: Target, limit: float | None) -> None:
    """Halt all ranks at one step."""
    with target.connect() as engine:
        _show(target, engine.pause(limit))


@click.command("continue")
@addressing
def resume(target: Target) -> None:
    """End a pause."""
    with target.connect() as engine:
        _show(target, engine.resume())


@click.command()
@addressing
def save(target: Target) -> None:
    """Write a checkpoint now, while training goes on."""
    with target.connect() as engine:
        _show(target, engine.save())


@click.command()
@addressing
def stop(target: Target) -> None:
    """Save, and end the job. If the save fails, the job goes on."""
    with target.connect() as engine:
        result = engine.stop()
    # So that the job can be started again as soon as this returns.
    deadline = time.monotonic() + _RELEASE_S
    while (
        target.run_dir
        and not target.controller
        and RunDir(target.run_dir).live_address()
        and time.monotonic() < deadline
    ):
        time.sleep(0.02)
    _show(target, result)


@click.command()
@click.option("--rank", "ranks", type=click.IntRange(0, 2**31 - 1), multiple=True, metavar="N", help="May be repeated.")
@click.option("--node", default="", metavar="NAME", help="All ranks on this host, as ttp status names it.")
@click.option("--shrink", is_flag=True, help="Go on without them, until ttp grow.")
@click.option("--cancel", is_flag=True, help="Cancel their drain, or with no rank or node every drain.")
@addressing
def drain(target: Target, ranks: tuple[int, ...], node: str, shrink: bool, cancel: bool) -> None:
    """Move ranks to new processes, with no step redone."""
    if not (ranks or node or cancel):
        raise click.UsageError("nothing to drain was named. Give --rank or --node.")
    with target.connect() as engine:
        _show(
            target, engine.cancel_drain(ranks, node=node) if cancel else engine.drain(ranks, node=node, shrink=shrink)
        )


@click.command()
@addressing
def grow(target: Target) -> None:
    """Bring back the ranks that a shrunk job goes without."""
    with target.connect() as engine:
        _show(target, engine.grow())


@click.command()
@click.argument("strategies", nargs=-1, metavar="[LIST]")
@click.option("--now", type=click.Choice(STRATEGY_NAMES), help="Take this one for the recovery that is waiting.")
@click.option("--parameter", default="", metavar="TEXT", help="For the ranks' handlers.")
@addressing
def strategy(target: Target, strategies: tuple[str, ...], now: str | None, parameter: str) -> None:
    """Show the strategies that are allowed, or allow those in the comma-separated LIST."""
    names = allowed_strategies(strategies)
    if strategies and not names:
        raise click.UsageError(f"{' '.join(strategies)!r} is no list of strategies. Use {', '.join(STRATEGY_NAMES)}.")
    if (names and now) or (parameter and not (names or now)):
        raise click.UsageError("give either LIST or --now. --parameter goes with one of them.")
    with target.connect(only_reading=True) as engine:
        if names:
            _show(target, engine.allow(names, parameter))
        elif now:
            _show(target, engine.choose(engine.status().offer, now, parameter))
        elif target.as_json:
            status = engine.status()
            show_json({"strategies": status.strategies, "offer": status.offer})
        else:
            status = engine.status()
            click.echo(",".join(status.strategies))
            if status.offer:
                click.echo(f"incident {status.offer.incident} could take {', '.join(status.offer.strategies)}")
