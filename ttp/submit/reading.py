"""Makes a description from a job file and flags. A flag overrides the file's key of the same name."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic

from ttp.controller.settings import read_toml
from ttp.errors import UsageError
from ttp.submit.description import Description, Role

_TABLES = ("env", "node_selector")
_LISTS = ("py_files", "sbatch_option", "volume", "secret", "inject", "rank_env")
_LOCAL_PATHS = ("script", "config", "py_files")
_REMEDIES = {
    "int_parsing": "give a whole number",
    "float_parsing": "give seconds, or a time such as 90s, 10m or 12h",
    "tuple_type": 'give a list, as in ["--lr", "0.1"]',
    "string_type": "give text, in quotes",
}


def merge(file: Path | None, flags: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    """Flags that were not given are None or empty. Lists and tables are added to."""
    values = read_toml(file, "--file") if file else {}
    for name in values.keys() - {*known}:
        close = difflib.get_close_matches(name, sorted(known), n=1)
        remedy = f"Did you mean {close[0]}?" if close else "The keys are the flags that describe a job."
        raise UsageError(f"{file} has the unknown key {name}. {remedy}")
    for name in (*_TABLES, "side_roles"):
        if not isinstance(values.setdefault(name, {}), dict):
            raise UsageError(f"{name} in {file} is not a table. Write it under [{name}].")
    for name in _LISTS:
        value = values.get(name, [])
        values[name] = [str(each) for each in value] if isinstance(value, list) else [str(value)]
    if file:
        _locate(values, file.parent)
    for name, value in flags.items():
        if name in _TABLES:
            values[name] |= dict(_pair(name, text) for text in value)
        elif name == "side_roles":
            values[name] |= dict(map(_side_role, value))
        elif name in _LISTS:
            values[name] += value
        elif value is not None:
            values[name] = value
    return values


def describe(values: dict[str, Any]) -> Description:
    if "script" not in values:
        raise UsageError("no script was named. Give it after the flags, or as script in the job file.")
    try:
        return Description.model_validate({"name": name_of(values), "nproc_per_node": values.get("gpus") or 1} | values)
    except pydantic.ValidationError as error:
        raise UsageError(" ".join(map(_explain, error.errors()))) from None


def name_of(values: Mapping[str, Any]) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", Path(str(values.get("script", ""))).stem.lower())
    return stem[:30].lstrip("0123456789-").rstrip("-") or "ttp"


def _locate(values: dict[str, Any], directory: Path) -> None:
    """Files that a job file names are looked for beside it first."""

    def find(name: object) -> object:
        return str(directory / name) if isinstance(name, str) and name and os.path.exists(directory / name) else name

    for key in values.keys() & set(_LOCAL_PATHS) - ({"script"} if values.get("module") else set()):
        values[key] = list(map(find, values[key])) if key in _LISTS else find(values[key])


def _pair(flag: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"--{flag.replace('_', '-')} {text!r} has no value. Write it as NAME=VALUE.")
    return name, value


def _side_role(text: str) -> tuple[str, dict[str, str]]:
    head, equals, command = text.partition("=")
    name, _, count = head.partition(":")
    if not equals:
        raise UsageError(f"--side-role {text!r} has no command. Write it as NAME=COMMAND or NAME:COUNT=COMMAND.")
    return name, {"command": command, "count": count or "1"}


def _explain(problem: Any) -> str:
    place, reason = (
        [str(each) for each in problem["loc"] if each != "[key]" and not isinstance(each, int)],
        _REMEDIES.get(problem["type"], problem["msg"]),
    )
    name, reason = ".".join(place), reason.removeprefix("Value error, ")
    if not place:
        return f"{reason}."
    if problem["type"] == "extra_forbidden":
        return f"{name} is unknown. A side role has {', '.join(Role.model_fields)}."
    if problem["type"] == "missing":
        return (
            f"{name} is not set. Give it in the job file"
            + f", or as --{name.replace('_', '-')}" * (len(place) == 1)
            + "."
        )
    return f"{name}={problem['input']!r} is not valid: {reason}. Correct the flag, or the job file."
