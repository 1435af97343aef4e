"""Where a rank finds its place in the job."""

import os
from pathlib import Path

from ttp.errors import UsageError
from ttp.storage.run_dir import RunDir
from ttp.wire import addresses
from ttp.wire.credentials import Credentials
from ttp.wire.line import Dialer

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


def controllers(directory: RunDir, given: str | None = None) -> list[str]:
    listed = given or os.environ.get("TTP_CONTROLLER")
    return [each.strip() for each in listed.split(",")] if listed else directory.controller_addresses()


def dialer(directory: RunDir) -> Dialer:
    if relay := os.environ.get("TTP_RELAY"):
        return Dialer(Credentials(secret=os.environ["TTP_RELAY_SECRET"]), relay)
    return Dialer(Credentials.find(directory.credentials))


def local_host(controller: str) -> str:
    """The address to listen on."""
    return addresses.chosen() or addresses.route_to(addresses.split_address(controller)[0])


def warm_up() -> None:
    directory = run_directory()
    for address in controllers(directory):
        dialer(directory).warm_up(address)
