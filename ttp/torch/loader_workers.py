"""DataLoader workers, which are seeded once and then draw for every sample, and which may die at any moment."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils.signal_handling import _set_SIGCHLD_handler

from ttp.torch.generators import Generators, States


class TaggingCollate:
    """Adds to each batch the worker's number and the state of those generators that it has used."""

    def __init__(self, collate: Callable[[Any], Any], initialise: Callable[[int], object] | None) -> None:
        self._collate, self._initialise = collate, initialise
        self._to_restore: dict[int, States] | None = None
        self._generators: Generators | None = None
        self._unused: States = {}

    @contextlib.contextmanager
    def restoring(self, workers: dict[int, States]) -> Iterator[None]:
        """Workers that start meanwhile carry on from these states."""
        self._to_restore = workers
        try:
            yield
        finally:
            self._to_restore = None

    def start_worker(self, worker: int) -> None:
        if self._initialise:
            self._initialise(worker)
        info = get_worker_info()
        dataset = info and info.dataset
        if self._to_restore is not None and (load := getattr(dataset, "__getitems__", None)):
            # On this worker's copy, which need not expect the empty batches of a seek.
            vars(dataset)["__getitems__"] = lambda indices: load(indices) if len(indices) else []
        self._generators = Generators({"dataset": dataset, "collate": self._collate})
        self._unused = self._generators.note()
        self._generators.restore((self._to_restore or {}).get(worker, {}))

    def __call__(self, samples: Any) -> tuple[Any, int, States]:
        batch = None if isinstance(samples, list) and not samples else self._collate(samples)
        info = get_worker_info()
        if info is None or self._generators is None:
            return batch, 0, {}
        return batch, info.id, {n: state for n, state in self._generators.note().items() if state != self._unused[n]}


def confine_worker_errors(may_raise: Callable[[], bool]) -> None:
    """torch raises a worker's death from a signal handler, which could tear an update or cut a save short.

    A loader that is not told finds out by itself when it next waits for that worker.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    _set_SIGCHLD_handler()
    handler = signal.getsignal(signal.SIGCHLD)

    def confined(number: int, frame: Any) -> None:
        with contextlib.suppress(*() if may_raise() else (RuntimeError,)):
            handler(number, frame)  # type: ignore[operator,misc]

    if callable(handler):
        signal.signal(signal.SIGCHLD, confined)
