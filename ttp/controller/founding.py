"""Decides how a controller comes by its job: it starts one, or finds that the last in its directory still runs."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from ttp.controller.settings import Settings
from ttp.core.council import address_of
from ttp.core.machine import Job
from ttp.core.messages import Hello, LauncherHello
from ttp.core.seat import Seat
from ttp.errors import Taken, UsageError
from ttp.storage import checkpoints
from ttp.storage.journal import Journal, Mark
from ttp.storage.run_dir import RunDir


@dataclass(frozen=True)
class Elastic:
    """The job takes as many nodes as come in time."""

    fewest: int
    most: int
    ranks_each: int
    last_call_s: float


class Founding:
    def __init__(self, settings: Settings, run_dir: RunDir, elastic: Elastic | None, *, alone: bool) -> None:
        self.notices: list[str] = []
        self.shared = run_dir.checkpoints.resolve()  # the same on all nodes, if each reaches it by a link
        self._settings, self._elastic = settings, elastic
        self._run_dir, self._journal, self._alone = run_dir, Journal(run_dir.journal), alone
        self._earlier = Mark.read(self.shared)
        self._updates = list(self._journal.read(self._earlier.run)) if self._earlier and not alone else []
        self._doubt_until_s: float | None = None
        self._last_call_s: float | None = None
        self._settled = False
        self._saved: tuple[checkpoints.Checkpoint | None, list[int]] | None = None

    @property
    def undecided(self) -> bool:
        return not self._settled

    @property
    def last_address(self) -> str:
        """Where the processes of a run that was cut short look for their controller."""
        return address_of(self._updates[-1].sender) if self._updates else ""

    def on_hello(self, seat: Seat, hello: Hello | LauncherHello) -> None:
        council = seat.council
        if self._settled or council.leader or council.run or not self._is_survivor(hello):
            return
        for update in self._updates:
            council.adopt(update)
        # It has that one's port, so that one is dead.
        if self._updates and self.last_address == address_of(council.me):
            council.succeed(self._updates[-1].sender)

    def _is_survivor(self, hello: Hello | LauncherHello) -> bool:
        """A rank of the earlier run shows that it still goes on. A launcher alone holds nothing."""
        return isinstance(hello, Hello) and self._earlier is not None and hello.run == self._earlier.run

    def advance(self, seat: Seat, waiting: Collection[Hello | LauncherHello], now_s: float) -> None:
        council = seat.council
        if self._alone and self._run_dir.is_led():
            raise Taken(f"a job still runs in {self._run_dir.path}. Stop it, or give another --run-dir.")
        if self._earlier and not self._alone and not self._settled:
            council.contacts.update(self._earlier.controllers)
            self._settled = bool(council.leader) or seat.job is not None
            if not self._doubt_until_s or any(map(self._is_survivor, waiting)) or self._run_dir.is_led():
                self._doubt_until_s = now_s + self._settings.silence_timeout
            self._doubt_until_s = max(self._doubt_until_s, council.warned_s + self._settings.silence_timeout)
            # A job that had a leader may only be out of reach, until it has removed its mark.
            if council.knows_of_leader and (mark := Mark.read(self.shared)) and mark.run == self._earlier.run:
                return
            if now_s < self._doubt_until_s or all(hello.run for hello in waiting):
                return
        if self._settled or not (size := self._world_size(waiting, now_s)):
            return
        self._settled, run = True, secrets.token_hex(8)
        settings = self._settings.model_copy(update={"world_size": size})
        policy, (found, saved) = settings.policy(), self._checkpoints()
        if found and found.world_size != size:
            raise UsageError(
                f"{found.path} was saved by {found.world_size} ranks, and this job has {size}. "
                "That would change the global batch, and each rank's place in the data. "
                f"Run with {found.world_size} ranks, or give another --run-dir to start afresh."
            )
        if self._elastic and "min_ranks" not in settings.model_fields_set:
            policy = replace(policy, min_ranks=self._elastic.fewest * self._elastic.ranks_each)
        if self._elastic and found:
            self.notices.append(f"that takes {size // self._elastic.ranks_each} nodes, as many as wrote the checkpoint")
        self._journal.remove()
        Mark.remove(self.shared) if self._alone else Mark(run, (address_of(council.me),)).write(self.shared)
        seat.found(Job(size, policy, str(self.shared), saved), run, now_s)

    def _world_size(self, waiting: Collection[Hello | LauncherHello], now_s: float) -> int:
        """0 while it waits for nodes."""
        if (elastic := self._elastic) is None:
            return self._settings.world_size
        found, _ = self._checkpoints()
        if found:
            return min(max(found.world_size // elastic.ranks_each, elastic.fewest), elastic.most) * elastic.ranks_each
        nodes = sum(isinstance(hello, LauncherHello) and not hello.run for hello in waiting)
        self._last_call_s = (self._last_call_s or now_s + elastic.last_call_s) if nodes >= elastic.fewest else None
        due = nodes >= elastic.most or (self._last_call_s is not None and now_s >= self._last_call_s)
        return min(nodes, elastic.most) * elastic.ranks_each * due

    def _checkpoints(self) -> tuple[checkpoints.Checkpoint | None, list[int]]:
        self._saved = self._saved or self._survey(self.shared)
        return self._saved

    def _survey(self, directory: Path) -> tuple[checkpoints.Checkpoint | None, list[int]]:
        checkpoints.remove_partial(directory)
        found, damaged = checkpoints.newest(directory)
        newer, unusable = checkpoints.gather(directory, found.step if found else -1)
        found = newer or found
        self.notices += [f"skipping a checkpoint: {problem}" for problem in (*unusable, *damaged)]
        if found is None:
            return None, []
        inexact = f"; NOT EXACT: {found.inexact}" if found.inexact else ""
        self.notices.append(f"resuming at step {found.step} from {found.path}{inexact}")
        return found, [step for step in checkpoints.steps(directory) if step <= found.step]
