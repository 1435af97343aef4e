"""The training loop behind `Job.steps`."""

from collections.abc import Callable, Iterator, Sequence

from ttp.errors import ControllerLost, StateLost, TtpError, UsageError
from ttp.processor import Processor
from ttp.torch.groups import DataPlane
from ttp.torch.guard import Guard, Place
from ttp.torch.handlers import Handlers
from ttp.torch.protected import Protected
from ttp.torch.step import Batches, Step
from ttp.torch.updates import Updates

Periodic = tuple[int, Callable[[], object]]

# Hardware, drivers and networks raise these. Any other type is a bug in the script.
_MAYBE_TRANSIENT = (RuntimeError, MemoryError, OSError, TtpError)


class Loop:
    def __init__(self, processor: Processor, plane: DataPlane, protected: Protected, guard: Guard) -> None:
        self._processor, self._plane, self._feed, self._guard = processor, plane, protected.feed, guard
        self._updates = Updates(protected, lambda: guard.gate(updating=True))
        self._handlers = Handlers(processor, plane, protected, guard, self._updates)

    def run(self, total: int, accumulate: int, periodic: Sequence[Periodic]) -> Iterator[Step]:
        """Recoveries happen here and nowhere else, so that all ranks go on from the same line of the script."""
        guard = self._guard
        try:
            while True:
                try:
                    guard.advance()
                except Exception as error:
                    self._fail(error)
                if guard.faulted or self._processor.stopped:
                    self._processor.wait_for_verdict()
                index = guard.step
                due = [function for interval, function in periodic if index and index % interval == 0]
                try:
                    guard.begin(functions_due=bool(due) or index >= total)  # An export may change the weights too.
                    for function in due:
                        function()
                    if due:
                        guard.after_functions()
                    if index >= total:
                        guard.finish()
                        return
                except Exception as error:
                    self._fail(error)
                    continue
                batches = Batches(self._feed.fetch, range(index * accumulate, (index + 1) * accumulate))
                step = Step(index, batches, self._updates.enter_block, self._leave_block)
                yield step
                if not step._entered:
                    raise UsageError(f"step {index} was never entered. Put its work, or `pass`, under `with step:`.")
        finally:
            self._updates.close()
            self._plane.interceptor = None

    def _leave_block(self, error: BaseException | None) -> bool:
        self._updates.leave_block(whole=error is None)
        if error is None:
            try:
                self._guard.commit()
                return True
            except Exception as raised:
                error = raised
        if self._guard.stranded and self._updates.all_done and not isinstance(error, StateLost):
            self._updates.catch_up_schedulers()
            self._guard.commit_cut_short()
        elif isinstance(error, Exception):
            self._fail(error)
        return False

    def _fail(self, error: Exception) -> None:
        guard = self._guard
        if isinstance(error, ControllerLost):
            raise error
        if isinstance(error, UsageError):
            self._handlers.leaving = "cannot go on until the script is changed"
        elif guard.place is Place.AFTER_GATE and not guard.faulted and not isinstance(error, _MAYBE_TRANSIENT):
            # Taking a replica's state would skip the line that raised, and so hide the bug.
            self._handlers.leaving = "has a bug in the code after its update"
        guard.fail(error)
