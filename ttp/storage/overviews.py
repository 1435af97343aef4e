"""The newest overview of a run, kept in its directory so that its page can be written afterwards."""

import os
from dataclasses import dataclass

import msgspec

from ttp.core.overview import Overview
from ttp.errors import UsageError
from ttp.storage.run_dir import RunDir

FORMAT = 1


@dataclass(frozen=True)
class _Stored:
    format: int
    overview: msgspec.Raw


def write(run_dir: RunDir, overview: Overview) -> None:
    staging = run_dir.overview.with_suffix(f".{os.urandom(4).hex()}")
    try:
        staging.write_bytes(msgspec.json.encode({"format": FORMAT, "overview": overview}))
        staging.replace(run_dir.overview)
    finally:
        staging.unlink(missing_ok=True)


def read(run_dir: RunDir) -> Overview:
    path = run_dir.overview
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=_Stored)
        if stored.format > FORMAT:
            raise UsageError(f"{path} was written by a newer ttp. Upgrade ttp to read it.")
        return msgspec.json.decode(stored.overview, type=Overview)
    except FileNotFoundError:
        raise UsageError(f"no training is on record in {run_dir.path}. Check the run directory, or wait.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Make it readable.") from None
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is damaged ({error}). `ttp incidents` still lists the incidents.") from None
