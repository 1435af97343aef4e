"""torchrun's flags, in both spellings and with its PET_ environment variables."""

import os
import re
import signal
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ttp.agent.spec import RANK_VARIABLES, RankSetting
from ttp.core.roster import MAX_WORLD_SIZE

Command = TypeVar("Command", bound=Callable[..., Any])

# The controller is the rendezvous, exits are seen at once, and workers always fork.
_WITHOUT_EFFECT = (
    "rdzv-backend",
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
    command = flag("run-path", hidden=True, expose_value=False, is_flag=True)(command)
    for name in _UNSUPPORTED:
        is_flag = name == "virtual-local-rank"
        command = flag(name, hidden=True, expose_value=False, is_flag=is_flag, callback=_refuse)(command)
    return command


def _refuse(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        name = option.opts[0].removeprefix("--")
        raise click.UsageError(f"ttp run does not support --{name}. Leave it out, and {_UNSUPPORTED[name]}.")


def node_range(context: click.Context, option: click.Parameter, value: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", value)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise click.BadParameter(f"{value!r} is no number of nodes. Write it as 4, or as MIN:MAX such as 2:4.")
    return int(match[1]), int(match[2] or match[1])


def rendezvous_times(context: click.Context, option: click.Parameter, value: str) -> dict[str, float]:
    """Its other keys are for torchrun's own backends."""
    times = {"join_timeout": 600.0, "last_call_timeout": 30.0}
    for key, _, text in (pair.strip().partition("=") for pair in value.split(",")):
        key = "join_timeout" if key == "timeout" else key
        if key in times and not re.fullmatch(r"[0-9]{1,7}(\.[0-9]+)?", text):
            raise click.BadParameter(f"{key} is {text!r}. Give it in seconds, as in {key}=600.")
        if key in times:
            times[key] = float(text)
    return times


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


def rank_settings(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> tuple[RankSetting, ...]:
    settings = []
    for text in texts:
        span = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
        match = re.fullmatch(rf"({span}(?:,{span})*):([A-Za-z_]\w*)=([^\0]{{0,4096}})", text)
        ends = [[int(end) for end in each.split("-")] for each in match[1].split(",")] if match else []
        spans = tuple(range(each[0], each[-1] + 1) for each in ends)
        if not (match and all(spans)):
            raise click.BadParameter(f"{text[:80]!r} is no setting. Write it as 0,4-7:NAME=VALUE, in under 4 KiB.")
        if match[2] in (*RANK_VARIABLES, "WORLD_SIZE"):
            raise click.BadParameter(f"ttp sets {match[2]} itself. Use another name.")
        settings.append(RankSetting(spans, match[2], match[3]))
    return tuple(settings)


def signal_list(context: click.Context, option: click.Parameter, value: str) -> list[signal.Signals]:
    names = [name.strip() for name in value.split(",")]
    if unknown := set(names) - (signal.Signals.__members__.keys() - {"SIGKILL", "SIGSTOP", "SIGCHLD"}):
        raise click.BadParameter(f"{min(unknown)!r} is not a signal that can be handled. Use names such as SIGTERM.")
    # Under nohup, a hang-up stays ignored.
    hangup_ignored = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.Signals[name] for name in names if not (name == "SIGHUP" and hangup_ignored)]
