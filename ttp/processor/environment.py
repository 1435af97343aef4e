"""Where a rank finds its place in the job."""

import os
from pathlib import Path

from ttp.errors import UsageError
from ttp.processor.link import Channel, connect
from ttp.storage.run_dir import RunDir

_REMEDY = "Start the script with `ttp run`, or set RANK, WORLD_SIZE and TTP_RUN_DIR to join a ttp-controller."


def number(name: str, given: int | None = None) -> int:
    if given is not None:
        return given
    text = os.environ.get(name)
    if text is None:
        raise UsageError(f"{name} is not set. {_REMEDY}")
    if not text.removeprefix("-").isdecimal() or len(text) > 18:
        raise UsageError(f"{name}={text!r} is not a whole number in range. {_REMEDY}")
    return int(text)


def run_directory(given: str | os.PathLike[str] | None = None) -> RunDir:
    path = given or os.environ.get("TTP_RUN_DIR")
    if not path:
        raise UsageError(f"TTP_RUN_DIR is not set. {_REMEDY}")
    return RunDir(Path(path))


def channel(run_dir: str | os.PathLike[str] | None = None, controller: str | None = None) -> Channel:
    directory = run_directory(run_dir)
    address = controller or os.environ.get("TTP_CONTROLLER") or directory.controller_address()
    return connect(address, directory.credentials)
