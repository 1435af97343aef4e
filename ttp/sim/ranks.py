"""Plays the ranks: they take as long over each of the core's orders as the hardware says, and answer."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ttp.core.events import FromRank, Send
from ttp.core.machine import Job
from ttp.core.messages import Action, Committed, Heartbeat, Holdings, Order, RankMessage, Ready, ReplicaGroup, Reply
from ttp.core.planner import choose_carriers, heaviest_load
from ttp.core.replicas import Shards, declare
from ttp.sim.fold import Fold
from ttp.sim.memory import Memory
from ttp.sim.meter import Use
from ttp.sim.tenant import Tenant
from ttp.sim.timers import Timers

_SMALL_JOB = 16  # Beyond this many, a node's copies of the model are one rank to the core.


@dataclass
class Process:
    incarnation: int
    has_state: bool = False
    corrupted: bool = False


@functools.cache
def _heaviest_load(copies: int, missing: int) -> int:
    """The batches that the busiest copy of the model works through in a step."""
    carriers = choose_carriers((Shards(0, (tuple(range(copies)),), ()),), set(range(copies - missing, copies)))
    return heaviest_load(carriers or {})


class Ranks:
    """One of the core's ranks stands for all that a node has of one copy of the model."""

    def __init__(self, tenant: Tenant, fold: Fold, tell: Callable[..., None]) -> None:
        self._tenant, self._meter, self._fold, self._tell = tenant, tenant.meter, fold, tell
        hardware = self._hardware = tenant.job.hardware
        shape = hardware.shape
        self.per_node = max(1, min(shape.copies_per_row, _SMALL_JOB // shape.nodes))
        self.count = fold.rows * fold.columns * self.per_node
        self.processes: dict[int, Process] = {}
        self.undetected = 0
        self._memory = Memory(hardware, fold) if shape.copies == 1 else None
        self.ready = Ready(
            (declare(ReplicaGroup(range(self.count), fold.rows * self.per_node)),),
            can_reload=True,
            can_shrink=True,
            keeps_memory=self._memory is not None,
            whole_replicas=fold.columns > 1,
        )
        self._active: Iterable[int] = ()
        self._sends: list[Send] = []  # the parts of the latest order
        self._busy = self._closed = False
        self._round, self._stretch, self._alarm = (Timers(tenant.env) for _ in range(3))

    def follow(self, core: Job) -> None:
        self._core = core

    def renew(self, rank: int, incarnation: int) -> Process:
        process = self.processes[rank] = Process(incarnation)
        return process

    def evict(self, rank: int, incarnation: int) -> None:
        if rank in self.processes and self.processes[rank].incarnation == incarnation:
            del self.processes[rank]

    def kill(self, rank: int) -> Process | None:
        if rank in self._active:
            self._halt()
        return self.processes.pop(rank, None)

    def damage(self, rank: int, *, everyone: bool) -> Process | None:
        if rank not in self._active:
            return None
        self._halt()
        process = self.processes[rank]
        process.has_state, process.corrupted = False, everyone
        return process

    def wipe(self, slot: int) -> None:
        if self._memory:
            self._memory.wipe(slot)

    def account(self) -> None:
        if not (self._meter.training or self._closed):
            waiting = self._tenant.wants and not self._busy
            self._meter.stand(Use.DETECTION if self.undetected else Use.WAITING if waiting else Use.RECOVERY)

    def close(self) -> None:
        self._closed = True
        for timers in (self._round, self._stretch, self._alarm):
            timers.cancel()

    def on_order(self, send: Send) -> None:
        """Ranks with a part of their own in an order get it apart from the rest. All act once all have it."""
        if self._sends and self._sends[0].order.number == send.order.number:
            self._sends.append(send)
            return
        sends = self._sends = [send]
        if Action.STOP in send.order.actions:
            self._halt()
            self._round.cancel()
        self._round.after(0, lambda: self._begin(sends))

    def _begin(self, sends: list[Send]) -> None:
        hardware, order = self._hardware, sends[0].order
        ranks = [rank for send in sends for rank in send.ranks]
        match order.actions:
            case (Action.STOP,):
                self._work(hardware.stop_s, lambda: self._stop(ranks, order))
            case (Action.REBUILD, Action.REPAIR, *_):
                moving = any(send.order.transfers for send in sends)
                self._work(hardware.rebuild_s + hardware.transfer_s * moving, lambda: self._restore(ranks, order))
            case (Action.REBUILD, source, *_):
                for process in self.processes.values():
                    process.has_state = False
                fetch_s = hardware.load_s if source is Action.RELOAD else hardware.stall_s + hardware.transfer_s
                self._work(hardware.rebuild_s + fetch_s, lambda: self._restore(ranks, order))
            case (Action.SAVE,):
                self._work(hardware.stall_s + hardware.write_s, lambda: self._say(ranks, Reply(order.number)))
            case (Action.RENAME,):
                self._say(ranks, Reply(order.number))
            case (Action.RESUME,) if self._are_sound(ranks):
                self._resume(ranks, order)
            case (action,):  # It may have come just ahead of the order to resume.
                self._round.after(0, lambda: self._obey_in_training(ranks, action, order))

    def _obey_in_training(self, ranks: list[int], action: Action, order: Order) -> None:
        meter = self._meter
        match action if meter.training else None:
            case Action.HOLD:
                self._say(ranks, Reply(order.number, boundary=meter.step + 1))
            case Action.HALT:
                self._at(order.step, lambda: self._say(ranks, Reply(order.number, boundary=order.step)))
            case Action.SNAPSHOT if order.step <= meter.step:
                self._say(ranks[:1], Reply(order.number, missed_at=meter.step))
            case Action.SNAPSHOT:
                self._at(order.step, lambda: self._write(ranks, order))
            case Action.PUBLISH:
                self._say(ranks, Reply(order.number))
                self._set_alarm()

    def _work(self, seconds: float, then: Callable[[], object]) -> None:
        def end() -> None:
            self._busy = False
            then()
            self.account()

        self._busy = True
        self.account()
        self._round.after(seconds, end)

    def _at(self, step: int, action: Callable[[], object]) -> None:
        self._stretch.after(self._meter.seconds_to(step), action)

    def _say(self, ranks: Iterable[int], message: RankMessage) -> None:
        self._say_each(ranks, lambda rank: message)

    def _say_each(self, ranks: Iterable[int], message: Callable[[int], RankMessage]) -> None:
        generation, alive = self._core.state.generation, self.processes
        self._tell(*[FromRank(r, alive[r].incarnation, generation, message(r)) for r in ranks if r in alive])

    def _are_sound(self, ranks: Iterable[int]) -> bool:
        """A collective never ends while one of its ranks is gone."""
        return all(rank in self.processes for rank in ranks)

    def _stop(self, ranks: list[int], order: Order) -> None:
        step = self._meter.step
        usual = Reply(order.number, holdings=Holdings((step,), reached=step + 1))

        def reply(rank: int) -> Reply:
            process = self.processes[rank]
            if process.has_state and not self._memory:
                return usual
            memory = self._memory.readable_at(rank) if self._memory else ()
            held = Holdings((step,) * process.has_state, reached=step + 1, corrupted=process.corrupted, memory=memory)
            return Reply(order.number, holdings=held)

        self._say_each(ranks, reply)

    def _restore(self, ranks: list[int], order: Order) -> None:
        if self._are_sound(ranks):
            self._meter.go_back(order.step)
            for rank in ranks:
                self.processes[rank].has_state, self.processes[rank].corrupted = True, False
            self._say(ranks, Reply(order.number))

    def _resume(self, ranks: list[int], order: Order) -> None:
        tenant, hardware, state = self._tenant, self._hardware, self._core.state
        self._active = ranks
        for rank in ranks:
            self.processes[rank].has_state = True
        stalls = hardware.stall_s / (self._cycle_s + hardware.stall_s) * state.policy.checkpointing
        if self._memory:
            self._memory.on_resume(order.step, state.generation)
            stalls += (1 - stalls) * self._memory.share
        load = _heaviest_load(hardware.shape.rows * self.per_node, len(state.carriers) // self._fold.columns)
        self._meter.train(checkpoints=stalls, overhead=hardware.overhead, load=load)
        if tenant.job.steps:
            self._at(tenant.job.steps, tenant.finish)
        self._at(order.step + 1, lambda: self._commit(ranks, order.step))

    def _commit(self, ranks: list[int], step: int) -> None:
        self._set_alarm()
        self._say(ranks, Committed(step + 1))

    def _halt(self) -> None:
        if self._meter.training:
            self._meter.stand(Use.RECOVERY)
            if self._memory:
                self._memory.on_halt(self._meter.step)
        self._active = ()
        self._stretch.cancel()
        self._alarm.cancel()

    def _write(self, ranks: list[int], order: Order) -> None:
        hardware = self._hardware
        self._stretch.after(hardware.stall_s + hardware.write_s, lambda: self._say(ranks, Reply(order.number)))
        self._beat()

    def _beat(self) -> None:
        self._say([next(iter(self._active))], Heartbeat(self._meter.step))

    @property
    def _cycle_s(self) -> float:
        """From one checkpoint to the next, but for the stall."""
        return self._core.state.policy.checkpoint_s + self._hardware.write_s + self._hardware.step_s / 2

    def _set_alarm(self) -> None:
        """Wakes the core for a checkpoint. Of those before the next fault, only the last is played out."""
        tenant, core, now_s = self._tenant, self._core, self._tenant.env.now
        self._alarm.cancel()
        if not core.state.policy.checkpointing or math.isinf(fault_s := tenant.landlord.next_fault_s):
            return
        interval_s, last_s = core.state.policy.checkpoint_s, core.situation().last_checkpoint_s
        due_s, cycle_s = max(now_s, (last_s or 0) + interval_s), self._cycle_s + self._hardware.stall_s
        writing_s = self._meter.seconds_to(self._meter.step + 3) + cycle_s - interval_s
        skipped = max(0, (fault_s - due_s - writing_s) // cycle_s)
        self._alarm.after(due_s + skipped * cycle_s - now_s, self._wake)

    def _wake(self) -> None:
        """The core looks at its clock when it hears of a new step."""
        self._at(self._meter.step + 1, self._beat)
