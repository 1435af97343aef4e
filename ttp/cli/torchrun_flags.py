"""torchrun's flags, in both spellings and with its PET_ environment variables."""

import os
import re
import signal
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ttp.core.roster import MAX_WORLD_SIZE

Command = TypeVar("Command", bound=Callable[..., Any])

# One node needs no rendezvous, exits are seen at once, and workers always fork.
_WITHOUT_EFFECT = (
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-conf",
    "local-addr",
    "monitor-interval",
    "start-method",
    "event-log-handler",
    "logs-specs",
)
_UNSUPPORTED = {
    "numa-binding": "start `ttp run` under numactl",
    "duplicate-stdout-filters": "filter the logs with grep",
    "duplicate-stderr-filters": "filter the logs with grep",
    "virtual-local-rank": "choose the device from LOCAL_RANK",
}


def flag(name: str, *short: str, **settings: Any) -> Callable[[Command], Command]:
    underscored = name.replace("-", "_")
    shown = click.option(*short, f"--{name}", underscored, envvar=f"PET_{underscored.upper()}", **settings)

    def add(command: Command) -> Command:
        command = shown(command)
        if underscored != name:
            command.__click_params__[-1].opts.append(f"--{underscored}")  # type: ignore[attr-defined]
        return command

    return add


def other_flags(command: Command) -> Command:
    for name in _WITHOUT_EFFECT:
        command = flag(name, hidden=True, expose_value=False)(command)
    for name in ("standalone", "run-path"):
        command = flag(name, hidden=True, expose_value=False, is_flag=True)(command)
    for name in _UNSUPPORTED:
        is_flag = name == "virtual-local-rank"
        command = flag(name, hidden=True, expose_value=False, is_flag=is_flag, callback=_refuse)(command)
    for name in ("nnodes", "node-rank"):
        command = flag(name, hidden=True, expose_value=False, callback=_one_node)(command)
    return command


def _refuse(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        name = option.opts[0].removeprefix("--")
        raise click.UsageError(f"ttp run does not support --{name}. Leave it out, and {_UNSUPPORTED[name]}.")


def _one_node(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value not in ((None, "1", "1:1") if option.name == "nnodes" else (None, "0")):
        raise click.BadParameter(f"ttp run launches one node, so {value!r} is not supported. Leave the flag out.")


def process_count(context: click.Context, option: click.Parameter, value: str) -> int:
    count = int(value) if re.fullmatch(r"[0-9]{1,9}", value) else 0
    if value == "cpu":
        count = os.cpu_count() or 1
    elif value in ("auto", "gpu", "xpu"):
        import torch

        if torch.accelerator.is_available():
            count = torch.accelerator.device_count()
        elif value == "auto":
            count = os.cpu_count() or 1
        else:
            raise click.BadParameter(f"this machine has no {value.upper()}. Give a number, or cpu.")
    if not 1 <= count <= MAX_WORLD_SIZE:
        raise click.BadParameter(f"{value!r} is not a number from 1 to {MAX_WORLD_SIZE}, auto, cpu or gpu.")
    return count


def stream_masks(value: str, ranks: int, name: str) -> dict[int, int]:
    if re.fullmatch(r"[0-3]", value):
        return dict.fromkeys(range(ranks), int(value))
    if re.fullmatch(r"[0-9]+:[0-3](,[0-9]+:[0-3])*", value):
        return {int(rank): int(mask) for rank, mask in (pair.split(":") for pair in value.split(","))}
    remedy = "Give 0 (none), 1 (stdout), 2 (stderr), 3 (both), or pairs such as 0:1,1:3."
    raise click.BadParameter(f"{value!r} names no streams. {remedy}", param_hint=name)


def rank_set(context: click.Context, option: click.Parameter, value: str | None) -> frozenset[int] | None:
    if value and not re.fullmatch(r"[0-9]+(,[0-9]+)*", value):
        raise click.BadParameter(f"{value!r} is not a list of ranks. Write it as 0,1,2.")
    return frozenset(map(int, value.split(","))) if value else None


def signal_list(context: click.Context, option: click.Parameter, value: str) -> list[signal.Signals]:
    names = [name.strip() for name in value.split(",")]
    if unknown := set(names) - (signal.Signals.__members__.keys() - {"SIGKILL", "SIGSTOP", "SIGCHLD"}):
        raise click.BadParameter(f"{min(unknown)!r} is not a signal that can be handled. Use names such as SIGTERM.")
    # Under nohup, a hang-up stays ignored.
    hangup_ignored = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.Signals[name] for name in names if not (name == "SIGHUP" and hangup_ignored)]
