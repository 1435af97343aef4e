"""Where the tasks that a scheduler starts find each other, and learn that the job is over.

Each fact is the name of an empty file, so one listing reads them all.
"""

import contextlib
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ttp.errors import UsageError

WORKER = "worker"
_ENTRY = re.compile(r"(?P<role>[^.@]+)\.(?P<index>[0-9]+)@(?P<address>.+)")
_RESULT, _FIRST_STEP, _AGAIN, _BEGUN = "result-", "first-step-", "again", "begun"


@dataclass(frozen=True)
class TaskBook:
    path: Path

    def enter(self, role: str, index: int, address: str) -> None:
        """In place of any earlier task with that role and index."""
        prefix = f"{role}.{index}@"
        self._note(prefix + address)
        self._strike([name for name in self._names() if name.startswith(prefix) and name != prefix + address])

    def addresses(self) -> dict[str, dict[int, str]]:
        found: defaultdict[str, dict[int, str]] = defaultdict(dict)
        for match in filter(None, map(_ENTRY.fullmatch, self._names())):
            found[match["role"]][int(match["index"])] = match["address"]
        return found

    def conclude(self, code: int) -> None:
        self._note(f"{_RESULT}{code}")
        self._strike([name for name in self._names() if _ENTRY.fullmatch(name)])

    def result(self) -> int | None:
        """A failure outweighs a success, as one rank may yet fail while it exits."""
        names = self._names()  # NFS would remember that a file was missing.
        return next((code for code in (2, 1, 0) if f"{_RESULT}{code}" in names), None)

    def claim(self, index: int) -> bool:
        """False if the task with this index has used the book before."""
        fresh = (name := f"claimed-{index}") not in self._names()
        self._note(name)
        return fresh

    def note_begun(self) -> None:
        """The nodes have all met. The note is for this book and those beside it."""
        TaskBook(self.path.parent)._note(_BEGUN)

    def has_begun(self) -> bool:
        return _BEGUN in TaskBook(self.path.parent)._names()

    def note_first_step(self, step: int) -> None:
        self._note(f"{_FIRST_STEP}{step}")

    def first_step(self) -> int | None:
        return next((int(n.removeprefix(_FIRST_STEP)) for n in self._names() if n.startswith(_FIRST_STEP)), None)

    def ask_to_run_again(self) -> None:
        self._note(_AGAIN)

    def wants_to_run_again(self) -> bool:
        return _AGAIN in self._names()

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except OSError:
            return []

    def _note(self, name: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / name).touch()
        except OSError as error:
            raise UsageError(
                f"cannot write in {self.path}: {error.strerror}. Give a --run-dir that all nodes can write to."
            ) from None

    def _strike(self, names: list[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                (self.path / name).unlink()
