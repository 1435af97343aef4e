"""The training loop behind `Job.steps`."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ttp.errors import ControllerLost, FaultKind, TtpError, UsageError
from ttp.processor import Processor
from ttp.processor.faults import release_frames
from ttp.torch.guard import Guard, Place
from ttp.torch.handlers import Handlers
from ttp.torch.injection import Points
from ttp.torch.loader_workers import confine_worker_errors
from ttp.torch.plane import DataPlane
from ttp.torch.protected import Protected
from ttp.torch.saver import Saver
from ttp.torch.step import Batches, Step
from ttp.torch.updates import Updates

Periodic = tuple[int, Callable[[], object]]

# Hardware, drivers and networks raise these. Any other type is a bug in the script.
_MAYBE_TRANSIENT = (RuntimeError, MemoryError, OSError, TtpError)

_FETCHING, _IN_STEP, _BETWEEN = "data loading", "the step", "the code between steps"
_PERIODIC, _AFTERWARDS = "a job.every function", "the code after the loop"


class Loop:
    def __init__(
        self,
        processor: Processor,
        plane: DataPlane,
        protected: Protected,
        guard: Guard,
        periodic: Sequence[Periodic],
        *,
        closure_first: bool,
    ) -> None:
        self._periodic = periodic
        self._processor, self._plane, self._protected, self._guard = processor, plane, protected, guard
        self._activity = activity = processor.activity
        self._points = Points(processor.injector, plane, protected, lambda: guard.step)
        self._updates = Updates(protected, guard, self._points.reach, closure_first=closure_first)
        confine_worker_errors(
            lambda: activity.phase in (_FETCHING, _PERIODIC, _AFTERWARDS) and not processor.standing.held
        )
        self._handlers = Handlers(processor, plane, protected, guard, self._updates)
        self._saver = Saver(processor, protected, guard, self._updates)

    def run(
        self,
        is_last: Callable[[int], bool],
        also_due: Callable[[], list[Callable[[], object]]] = list,
        accumulate: int = 1,
    ) -> Iterator[Step]:
        """Recoveries happen here and nowhere else, so that all ranks go on from the same line of the script."""
        guard, processor = self._guard, self._processor
        try:
            while True:
                try:
                    finished = guard.step
                    guard.advance()
                    if guard.step > finished:
                        processor.injector.reach("step-done", finished)
                except Exception as error:
                    self._fail(error)
                if guard.faulted or processor.stopped:
                    processor.wait_for_verdict()
                index, self._activity.phase = guard.step, _BETWEEN
                due = [function for interval, function in self._periodic if index and index % interval == 0]
                due += also_due()
                last = self._saver.at_end = is_last(index)
                try:
                    guard.begin(functions_due=bool(due), last=last)
                    processor.between_steps()
                    if last and not processor.complete():
                        continue
                    if due:
                        self._run_periodic(due)
                    if last:
                        guard.finish()
                        return
                except Exception as error:
                    self._fail(error)
                    continue
                guard.set_out()
                self._plane.in_steps = True
                batches = Batches(self._fetch, range(index * accumulate, (index + 1) * accumulate), guard.cast)
                step = Step(index, batches, self._enter_block, self._leave_block)
                yield step
                if not step._entered:
                    raise UsageError(f"step {index} was never entered. Put its work, or `pass`, under `with step:`.")
        except GeneratorExit:
            if not sys.is_finalizing():
                guard.leave_early()
            raise
        finally:
            self._activity.phase, self._plane.in_steps = _AFTERWARDS, False
            self._plane.traffic.gate_follows = self._plane.traffic.peers_stay = False
            self._updates.close()
            self._points.close()
            guard.cast.habits.close()
            self._plane.interceptor = None

    def has_updated(self) -> bool:
        return self._guard.place is Place.AFTER_GATE

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """For code in a step that acts on the results of collectives before the gate has confirmed them."""
        self._plane.traffic.gate_follows = False
        yield
        self._plane.traffic.gate_follows = True

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        before, self._activity.phase = self._activity.phase, _FETCHING
        try:
            yield
        finally:
            self._activity.phase = before

    def _run_periodic(self, functions: Sequence[Callable[[], object]]) -> None:
        self._activity.phase, self._plane.in_steps = _PERIODIC, False
        with self._processor.preemption.interruptible(self._guard.before_functions()):
            for function in functions:
                function()
        self._activity.phase = _BETWEEN
        self._guard.after_functions()

    def _fetch(self, number: int) -> Any:
        with self.fetching():
            batch = self._protected.feed.fetch(number)
        self._points.after_fetch()
        return batch

    def _enter_block(self) -> None:
        self._activity.phase = _IN_STEP
        self._updates.enter_block()
        self._points.enter_block()

    def _leave_block(self, error: BaseException | None) -> bool:
        self._activity.phase = _BETWEEN
        self._points.leave_block()
        self._guard.cast.end_turns()
        self._updates.leave_block(whole=error is None)
        if error is None:
            try:
                self._guard.commit()
                return True
            except Exception as raised:
                error = raised
        if self._guard.stranded and self._updates.all_done and not self._processor.classify(error).loses_state:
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
        elif guard.place is Place.AFTER_GATE and not guard.faulted and self._is_bug(error):
            # Taking a replica's state would skip the line that raised, and so hide the bug.
            self._handlers.leaving = "has a bug in the code after its update"
        guard.fail(error)
        release_frames(error)

    def _is_bug(self, error: Exception) -> bool:
        return not isinstance(error, _MAYBE_TRANSIENT) and self._processor.classify(error) is FaultKind.OTHER
