"""Takes a rank through each step (open, gate, commit), and knows at every moment what it could recover to."""

import enum
from collections.abc import Callable
from dataclasses import replace

from ttp.errors import Interrupted, StateLost, UsageError
from ttp.processor import Holdings, Processor
from ttp.torch.buffers import version
from ttp.torch.checks import check_transferable
from ttp.torch.ddp import Wrappers
from ttp.torch.feeds import Feed
from ttp.torch.groups import DataPlane
from ttp.torch.mirror import Flag, Mirror, Note
from ttp.torch.protected import Protected, Snapshot
from ttp.torch.tail import Tail
from ttp.torch.timeline import Timeline

_LEARNING_STEPS = 2  # What a step's tail does is known when the next opens, and heard by all at that one's gate.
_LOST_RESULT = "a collective after the update was lost, and protected state may have depended on its result"


class Place(enum.Enum):
    BEFORE_GATE = enum.auto()
    AFTER_GATE = enum.auto()
    COMMITTED = enum.auto()  # in the script's own code between two steps


class Guard:
    def __init__(
        self,
        processor: Processor,
        plane: DataPlane,
        protected: Protected,
        wrappers: Wrappers,
        feed: Feed,
        copy_limit: int,
    ) -> None:
        self.timeline = Timeline(protected, copy_limit)
        self.mirror = Mirror(processor.rank, processor.world_size)
        self.place = Place.BEFORE_GATE
        self.step = processor.step  # the one in progress, or just committed
        self.faulted = False
        self._processor, self._plane, self._protected = processor, plane, protected
        self._wrappers, self._feed = wrappers, feed
        self._flags = Flag(0)  # as last agreed by all ranks
        self._wants_care = False
        self._learning_until = 0 if processor.replacement else processor.step + _LEARNING_STEPS
        self._tail_drifts = self._gap_drifts = False
        self._recovered = False
        self._working = self._copied_for_functions = False
        self._tail = Tail(processor.rank, self._on_lost_collective)
        self._before_loss: tuple[Snapshot, int] | None = None

    def start(self) -> None:
        """An original rank's first exchange, which is still part of its set-up."""
        self.mark()
        self._exchange(self.step, lambda: self.mirror.notes[self._processor.rank, self.step])

    def mark(self, inexact: str = "") -> None:
        """Notes the state as that at the start of `self.step`."""
        self.timeline.mark(self.step, inexact)
        self.mirror.notes[self._processor.rank, self.step] = Note(self._protected.note(), exact=True)
        self.place, self._working = Place.BEFORE_GATE, False

    def resume_at(self, step: int) -> None:
        self.step, self.faulted, self._recovered = step, False, True
        self._plane.interceptor = self._before_loss = None
        self.mirror.keep(range(step, step + 1))
        self.mirror.reset()
        self.mark()

    def advance(self) -> None:
        """From a committed step to the start of the next, with no communication."""
        if self.place is not Place.COMMITTED:
            return
        self._plane.interceptor = None
        tail, rank, previous = self._tail, self._processor.rank, self.timeline.points[self.step]
        self._wants_care |= not tail.only_logging or (tail.has_results and self._protected.open_ended)
        self.step += 1
        tainted = self._undo_lost_results()
        sent = self.mirror.notes[rank, self.step]
        self.mark(_LOST_RESULT if tainted else "")
        if self.mirror.notes[rank, self.step].blob != sent.blob:
            own = self.mirror.notes[rank, self.step]
            self.mirror.distrust(self.step)
            self.mirror.notes[rank, self.step] = own
            # In a careful step the last note was taken at the block's end, and otherwise at the gate.
            self._gap_drifts |= bool(self._flags)
            self._tail_drifts = self._wants_care = True
        if tainted and (previous.copy or tainted == "bulk"):
            del self.timeline.points[self.step]
            self.step -= 1
            self.place = Place.AFTER_GATE

    def begin(self, *, functions_due: bool) -> None:
        point = self.timeline.points[self.step]
        for name, packed in point.light.items():
            if not packed.complete:
                check_transferable(name, self._protected.replicated[name])
        if self._flags or self._recovered:
            self._exchange(self.step, lambda: self.mirror.notes[self._processor.rank, self.step])
        self._recovered, self._working = False, True
        self.timeline.keep_only(self.step)
        self.mirror.keep(range(self.step, self.step + 2))
        self._feed.commit()
        self._copied_for_functions = functions_due
        if self._flags or functions_due:  # Evaluation often swaps weights in and out.
            self.timeline.take_copy(self.step)

    def gate(self, *, updating: bool) -> None:
        """Raises unless this step is to be applied."""
        if self.place is Place.AFTER_GATE:
            if self._tail.lost_results and updating:
                raise Interrupted("a collective before this update was lost")
            return
        point = self.timeline.points[self.step]
        self._wrappers.settle()
        self._wants_care |= point.bulk_changed and not self._copied_for_functions
        self._protected.gradients_carried = not updating
        self._agree(lambda: self._note(drifts=self._tail_drifts))
        self._processor.begin_update(agreed=True)
        self.place, point.updated = Place.AFTER_GATE, True
        self._tail = self._plane.interceptor = Tail(self._processor.rank, self._on_lost_collective)

    def commit(self) -> None:
        """At the end of the block. Raises if the step does not count."""
        self.gate(updating=False)
        with self._plane.intercepted(None):
            self._wrappers.settle()
        if self._flags:
            at_gate = self.mirror.notes[self._processor.rank, self.step + 1].blob
            if self._protected.note() != at_gate:
                self._tail_drifts = self._wants_care = True
                self.mirror.distrust(self.step + 1)
            self._agree(lambda: self._note(drifts=self._gap_drifts), only_with_copy=True)
        self.place = Place.COMMITTED
        self._processor.finish_update(self.step + 1)

    def finish(self) -> None:
        """No rank leaves the loop until all have nothing left to repeat."""
        self._exchange(self.step, lambda: self.mirror.notes[self._processor.rank, self.step])
        self._processor.finish_update(self.step)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, StateLost):
            self.timeline.points.clear()
        if self.place is Place.AFTER_GATE and not self.faulted:
            self._wants_care = True  # Should it happen again, the step can then be repeated.
        if not self.faulted or isinstance(error, StateLost):
            self.faulted = True
            self._processor.report_fault(error)

    def excuse_collectives(self) -> None:
        """For the script's code after a failed block. Whatever that does to protected state is rolled back."""
        self._plane.interceptor = Tail(self._processor.rank, lambda error: True)

    def leave(self) -> None:
        self._plane.interceptor = None

    @property
    def salvageable(self) -> bool:
        """Whether an error cut the block short after the gate, with no harm done to the state."""
        point = self.timeline.points.get(self.step)
        return self.place is Place.AFTER_GATE and point is not None and not self._tail.lost_results

    def holdings(self, seen_by_processor: Holdings) -> Holdings:
        self.advance()
        points = self.timeline.points
        steps = self.timeline.reachable()
        return replace(
            seen_by_processor,
            steps=steps,
            reached=self.step + self._working if points else 0,
            private=self.mirror.copies(),
            inexact=points[max(steps)].inexact if steps else "",
        )

    def _note(self, *, drifts: bool) -> Note:
        could_repeat = Flag.LEARNING in self._flags and self.timeline.points[self.step].copy is not None
        return Note(self._protected.note(), exact=not (drifts or could_repeat))

    def _exchange(self, step: int, note: Callable[[], Note]) -> None:
        own = Flag.CAREFUL * (self._wants_care or Flag.CAREFUL in self._flags)
        own |= Flag.LEARNING * (self.step < self._learning_until)
        heard = self.mirror.exchange(self._plane.world, step, note(), Flag(own), self._protected.digest())
        if Flag.DIVERGED in heard:
            self._protected.diverge()
            again = replace(note(), blob=self._protected.note())
            heard = self.mirror.exchange(self._plane.world, step, again, Flag(own), 0)
        self._flags = heard

    def _agree(self, note: Callable[[], Note], *, only_with_copy: bool = False) -> None:
        """If any rank got through this exchange, all go on."""
        try:
            self._exchange(self.step + 1, note)
        except UsageError:
            raise
        except Exception as error:
            if (self._processor.rank, self.step + 1) not in self.mirror.notes:
                self.mirror.notes[self._processor.rank, self.step + 1] = note()
            self.faulted = True
            self._processor.report_fault(error)
            no_way_back = only_with_copy and self.timeline.points[self.step].copy is None
            if not no_way_back and not self._processor.wait_at_gate():
                raise Interrupted("the step was abandoned") from None

    def _on_lost_collective(self, error: Exception) -> bool:
        self.faulted = True
        self._processor.report_fault(error)
        point = self.timeline.points[self.step]
        if self.place is Place.AFTER_GATE and point.copy:
            return False  # Repeating the step gives the true result.
        if self._before_loss is None:
            self._before_loss = self._protected.light(), sum(map(version, point.bulk))
        return True

    def _undo_lost_results(self) -> str:
        """Says what a made-up result may have reached: "bulk", "light" or nothing. The second is put back."""
        before, self._before_loss = self._before_loss, None
        if before is None or not self._tail.lost_results:
            return ""
        light, versions = before
        if sum(map(version, self.timeline.points[self.step - 1].bulk)) != versions:
            return "bulk"
        suspects = {name: packed for name, packed in light.items() if self._protected.replicated[name].open_ended}
        self._protected.load_light(suspects)
        return "light" if self._protected.open_ended else ""
