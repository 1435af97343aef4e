"""The ranks that this process plays: its own, and in a shrunk job those that it carries.

Outside the loop over `step.batches` it plays its lead: rank 0, or a teammate of rank 0, if it carries such a one. The
others are guests.
"""

from collections.abc import Iterator, Mapping

from ttp.processor import Processor
from ttp.torch.buffers import versions
from ttp.torch.ddp import LocalPasses
from ttp.torch.division import Division
from ttp.torch.feeds import Feed
from ttp.torch.following import follow
from ttp.torch.gradients import differ, norms
from ttp.torch.habits import Habits
from ttp.torch.plane import DataPlane
from ttp.torch.protected import Protected, Snapshot, sampler_place
from ttp.torch.team_passes import TeamPasses


class Cast:
    def __init__(self, processor: Processor, plane: DataPlane, protected: Protected, division: Division) -> None:
        self.habits = Habits(processor, plane, protected, division)
        self.lead = processor.rank
        self.guests: dict[int, bytes] = {}  # the private state of each
        self._processor, self._plane, self._protected = processor, plane, protected
        self._team, self._own_feed = division.model_ranks, protected.feed
        self._feeds = {processor.rank: protected.feed}
        self._waiting_lead: bytes | None = None  # its private state, while a guest has its turn
        self._passes: LocalPasses | TeamPasses | None = None
        self._lead_as_followed = b""
        self._averaged = False

    @property
    def ranks(self) -> tuple[int, ...]:
        """Those that it is to play, which in a recovery it has yet to take up."""
        return self._processor.rank, *self._processor.carried

    def take_up(self, notes: Mapping[int, bytes], peer_note: bytes) -> str:
        """A rank with no note goes on from the peer's place in the data. Returns why it is not exact, if so."""
        protected, inexact = self._protected, ""
        self.end_turns()
        self.lead = min(self.ranks) if self._processor.carriers.get(0) in self._team else self._processor.rank
        self.guests, self._averaged = {}, False
        self._feeds = {rank: self._feeds.get(rank) or self._feed_for(rank, notes.get(rank)) for rank in self.ranks}
        for rank in sorted(self.ranks, key=lambda rank: rank == self.lead):
            self._switch_to(rank)
            if rank in notes:
                protected.restore_note(notes[rank])
            else:
                protected.follow_data_position(peer_note)
            if rank != self.lead:
                self.guests[rank] = notes.get(rank) or protected.note(with_gradients=False)
            if rank in notes and rank != self._processor.rank and not protected.has_same_loader(notes[rank]):
                self.habits.obstacle = self.habits.obstacle or "the ranks' loaders differ in more than their rank"
            inexact = inexact or protected.feed.inexact()
        self._lead_as_followed = protected.note() if self.guests else b""
        return inexact

    def follow_lead(self) -> None:
        """Brings the guests up to date with what the script has done since their last turn."""
        if not self.guests or (note := self._protected.note()) == self._lead_as_followed:
            return
        before, self._lead_as_followed = self._lead_as_followed, note
        for rank, guest in self.guests.items():
            self.guests[rank], exact = follow(guest, before, note, self._protected.per_rank, gradients=self._averaged)
            if not exact:
                self._processor.report_inexact(
                    "the script draws random numbers or changes per-rank state outside the loop over step.batches, "
                    "and that is not repeated for carried ranks"
                )

    def commit(self) -> None:
        for feed in self._feeds.values():
            feed.commit()

    def turns(self) -> Iterator[int]:
        """One pass over the step's batches: yields each rank while its private state is in place."""
        self.habits.check_leftovers()
        if not self.habits.watching:
            yield self.lead
            return
        self.habits.begin_pass()
        if not self._processor.carriers:
            yield self.lead
            self.habits.end_pass()
            return
        self.follow_lead()
        self._passes = passes = (
            TeamPasses(self._plane, self._protected, self._team)
            if len(self._team) > 1
            else LocalPasses(self._protected.wrappers.all, repeated=bool(self.guests))
        )
        yield from self._shrunk_turns(passes)
        self.habits.end_pass()
        self.habits.oppose(
            "its last backward pass is under no_sync, and an earlier one is not" * passes.half_synchronised
        )
        if self.habits.differentiated:
            self._averaged = passes.average()

    def end_turns(self) -> None:
        """Also after a pass that was cut short."""
        passes, self._passes, self.habits.inside = self._passes, None, False
        if passes:
            passes.close()
        note, self._waiting_lead = self._waiting_lead, None
        if note is not None:
            self._switch_to(self.lead)
            self._protected.swap_in(note)

    def _shrunk_turns(self, passes: LocalPasses | TeamPasses) -> Iterator[int]:
        protected = self._protected
        at_start = protected.small_replicated()
        large = [*protected.parameters, *(tensor for packed in at_start.values() for tensor in packed.large)]
        before, sizes = versions(large), norms(large)
        yield self.lead
        self.habits.end_turn()
        passes.end_first_turn()
        if self.guests:
            self._waiting_lead, at_end = protected.note(with_gradients=False), protected.small_replicated()
            for rank, note in self.guests.items():
                self._put_back(at_start)  # A counter of batches, say, must move once and not once for each rank.
                self._switch_to(rank)
                protected.swap_in(note)
                passes.repeat()
                yield rank
                self.habits.end_turn()
                self.guests[rank] = protected.note(with_gradients=False)
            self._put_back(at_end)
            self._lead_as_followed = self._waiting_lead
        self.end_turns()
        if versions(large) != before or differ(sizes, norms(large)):
            self.habits.oppose("it changes weights or other large state inside the loop over step.batches")

    def _feed_for(self, rank: int, note: bytes | None) -> Feed:
        """Under model parallelism a rank's place in its sampler is not its rank."""
        if note is None and self._own_feed.place not in (None, self._processor.rank):
            self.habits.obstacle = self.habits.obstacle or f"it is not known which samples are rank {rank}'s"
        return self._own_feed.for_rank(rank, sampler_place(note) if note else rank)

    def _put_back(self, wanted: Snapshot) -> None:
        now = self._protected.small_replicated()
        self._protected.load_light({name: packed for name, packed in wanted.items() if now[name].blob != packed.blob})

    def _switch_to(self, rank: int) -> None:
        self._protected.feed = self._feeds[rank]
        self._plane.act_as(rank)
