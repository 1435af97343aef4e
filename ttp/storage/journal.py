"""The leader's ledger on disk, for a controller that is restarted; and the mark of the run that uses a directory."""

import contextlib
import json
import os
import struct
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec
import xxhash

from ttp.core.messages import Note
from ttp.errors import UsageError

FORMAT = 1
_MARK = ".run.json"
_START = struct.Struct("<8sI")  # the magic and the format
_MAGIC = b"ttp-jrnl"
_RECORD = struct.Struct("<QQ")  # size and checksum
_SLACK_BYTES = 1 << 20
_MARK_PATIENCE_S = 3  # for a network file system's caches


class Journal:
    """A file for each term, so that a deposed leader does not write into its successor's."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._size = self._whole_size = 0

    @property
    def wants_whole(self) -> bool:
        return not self._whole_size or self._size > 2 * self._whole_size + _SLACK_BYTES

    def append(self, update: Note, *, durably: bool) -> None:
        data, whole = msgspec.msgpack.encode(update), update.since is None
        path = self._directory / f"{update.run}-{update.term:09d}"
        target = path.with_suffix(".new") if whole else path
        record = _START.pack(_MAGIC, FORMAT) * whole + _RECORD.pack(len(data), xxhash.xxh3_64_intdigest(data)) + data
        try:
            if whole:
                self._directory.mkdir(mode=0o700, exist_ok=True)
            with target.open("wb" if whole else "r+b") as file:
                file.seek(0, os.SEEK_END)
                file.write(record)
                file.flush()
                if durably:
                    os.fdatasync(file.fileno())
            if whole:
                target.replace(path)
                self._size, self._whole_size = 0, len(record)
                self._remove_before(path)
            self._size += len(record)
        except OSError as error:
            self._whole_size = 0
            with contextlib.suppress(OSError):  # An old one must not pass for the newest.
                self._remove_before(path.with_suffix(".new~"))
            if whole or not isinstance(error, FileNotFoundError):  # A successor has removed it.
                raise

    def _remove_before(self, path: Path) -> None:
        for other in self._directory.iterdir():
            if other.name < path.name:
                other.unlink(missing_ok=True)

    def read(self, run: str) -> Iterator[Note]:
        """The newest term's updates. A last one that was cut short had not been acted on."""
        path = max((each for each in self._directory.glob(f"{run}-*") if not each.suffix), default=None)
        data = memoryview(path.read_bytes() if path else b"")
        if len(data) < _START.size or data[: len(_MAGIC)] != _MAGIC:
            return
        if _START.unpack_from(data)[1] > FORMAT:
            raise UsageError(f"{path} was written by a newer ttp. Upgrade ttp to go on with that job.")
        data = data[_START.size :]
        while len(data) >= _RECORD.size:
            size, checksum = _RECORD.unpack_from(data)
            record, data = data[_RECORD.size : _RECORD.size + size], data[_RECORD.size + size :]
            if xxhash.xxh3_64_intdigest(record) == checksum:
                yield msgspec.msgpack.decode(record, type=Note)
                continue
            if bytes(data).strip(b"\0"):  # A power loss may leave zeros.
                raise UsageError(f"{path} is damaged. Remove it, and the job starts again from its last checkpoint.")
            return

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            for path in self._directory.iterdir():
                path.unlink()
            self._directory.rmdir()


@dataclass(frozen=True)
class Mark:
    """Lies among the checkpoints while a run lasts. A node that cannot see it does not share them."""

    run: str
    controllers: tuple[str, ...]

    @staticmethod
    def read(checkpoints: Path) -> "Mark | None":
        try:
            os.listdir(checkpoints)  # NFS then forgets that the file was missing.
            return msgspec.json.decode((checkpoints / _MARK).read_bytes(), type=Mark)
        except (OSError, msgspec.DecodeError):
            return None

    def write(self, checkpoints: Path) -> None:
        staging = checkpoints / f"{_MARK}.{os.getpid()}"
        staging.write_text(json.dumps({"format": FORMAT, **asdict(self)}))
        staging.replace(checkpoints / _MARK)

    @staticmethod
    def remove(checkpoints: Path) -> None:
        with contextlib.suppress(OSError):
            (checkpoints / _MARK).unlink()


def check_shared(checkpoints: str, run: str) -> None:
    deadline_s = time.monotonic() + _MARK_PATIENCE_S
    while checkpoints and not ((mark := Mark.read(Path(checkpoints))) and mark.run == run):
        if time.monotonic() > deadline_s:
            raise UsageError(
                f"this node does not share {checkpoints} with the controller, so no checkpoint would be whole. "
                "Give all nodes one --run-dir on a shared file system."
            )
        time.sleep(0.1)
