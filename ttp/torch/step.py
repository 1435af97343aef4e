"""One training step, as the script sees it."""

from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any

from ttp.errors import UsageError


class Batches(Sequence[Any]):
    """Each is fetched when it is first asked for, so random draws come in the order of a plain loop."""

    def __init__(self, fetch: Callable[[int], Any], numbers: range) -> None:
        self._fetch, self._numbers = fetch, numbers
        self._fetched: list[Any] = []

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Any]:
        # Sequence's own would take a data set's IndexError for the end.
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]
        while len(self._fetched) <= index:
            self._fetched.append(self._fetch(self._numbers[len(self._fetched)]))
        return self._fetched[index]


class Step:
    """A fault inside `with step:` is swallowed and repaired, and the loop then gives the step that is due.

    `committed` says, after the block, whether it ran to its end and counts.
    """

    def __init__(
        self, index: int, batches: Batches, enter: Callable[[], None], leave: Callable[[BaseException | None], bool]
    ) -> None:
        self.index = index
        self.batches = batches
        self.committed = False
        self._entered = False
        self._enter, self._leave = enter, leave

    def __enter__(self) -> "Step":
        if self._entered:
            raise UsageError("`with step:` was entered twice. Put the whole step in one block.")
        self._entered = True
        self._enter()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self.committed = self._leave(error)
        return isinstance(error, Exception)
