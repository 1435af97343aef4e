"""One training step, as the script sees it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any

import torch

from ttp.errors import UsageError
from ttp.torch.cast import Cast


class _Uncompiled(Iterator[Any]):
    """A script may compile the function that has its loop."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __next__(self) -> Any:
        return next(self._batches)


class Batches(Sequence[Any]):
    """Each is fetched when it is first asked for, so random draws come in the order of a plain loop.

    In a shrunk job, a loop also gets those of the ranks that this one carries. The length stays that of one rank's, so
    that a loss which is divided by it keeps its weight.
    """

    def __init__(self, fetch: Callable[[int], Any], numbers: range, cast: Cast) -> None:
        self._fetch, self._numbers, self._cast = fetch, numbers, cast
        self._fetched: defaultdict[int, list[Any]] = defaultdict(list)  # by rank

    def __len__(self) -> int:
        return len(self._numbers)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __iter__(self) -> Iterator[Any]:
        return _Uncompiled(self._get(rank, index) for rank in self._cast.turns() for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        self._cast.habits.oppose("it indexes step.batches, where a loop would get the missing ranks' batches too")
        return self._get(self._cast.lead, range(len(self))[index])

    def _get(self, rank: int, index: int) -> Any:
        fetched = self._fetched[rank]
        while len(fetched) <= index:
            fetched.append(self._fetch(self._numbers[len(fetched)]))
        return fetched[index]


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
