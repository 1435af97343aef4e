"""This node's processes: the template, the spares and the ranks."""

import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from ttp.agent import linux
from ttp.agent.output import Pump
from ttp.agent.spec import Instruction, NodeSpec
from ttp.core.messages import Replace
from ttp.errors import TtpError
from ttp.storage import shelves

_LESSONS_S = (0.5, 1.0, 10.0, 100.0)  # apart, for a new spare, as the ranks may still be in their set-up


@dataclass(eq=False)
class Worker:
    pid: int
    socket: socket.socket
    pipes: list[int]
    rank: int | None = None
    incarnation: int = 0
    exit_code: int | None = None

    def tell(self, instruction: Instruction) -> None:
        with contextlib.suppress(ConnectionError):  # Its exit is reported in the usual way.
            self.socket.send(json.dumps(vars(instruction)).encode())


class Pool:
    def __init__(self, spec: NodeSpec) -> None:
        self.on_exit: Callable[[Worker], None] = lambda worker: None  # for those that had a rank
        self.ranks: dict[int, Worker] = {}  # the latest of each, live or not
        self._spec = spec
        self._live: dict[int, Worker] = {}
        self._spares: list[Worker] = []
        self._pumps: list[Pump] = []
        self._unclaimed_exits: dict[int, int] = {}
        self._forking = asyncio.Lock()
        self._changed = asyncio.Event()
        self._shelves = shelves.create(spec.ranks)
        linux.adopt_orphans()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        self._start_template()

    async def start(self, order: Replace, environment: dict[str, str]) -> None:
        rank, incarnation, beside = order.rank, order.incarnation, order.beside
        if not beside:
            self.vacate(rank)
        worker = self._spares.pop(0) if self._spares else await self._fork()
        if linux.is_stopped(worker.pid):
            linux.signal_group(worker.pid, signal.SIGCONT)
        worker.rank, worker.incarnation = rank, incarnation
        if not beside:
            self.ranks[rank] = worker
        self._changed.set()
        spec = self._spec
        spec.error_file(rank).unlink(missing_ok=True)
        own = spec.own_environment(rank)
        environment = own | environment | spec.rank_environment(rank, incarnation, order.master)
        worker.tell(Instruction(environment, start=True, afresh=bool(own)))
        worker.socket.close()
        doing = "prepares beside this rank's own" if beside else "takes this rank"
        heading = f"ttp: a new process {doing}, on {order.node}" * bool(incarnation)
        for stream, pipe in enumerate(worker.pipes, start=1):
            prefix = spec.console.prefix(spec.role, rank % spec.ranks, stream)
            labels = {"rank": rank, "stream": ("stdout", "stderr")[stream - 1]} if spec.console.as_json else {}
            self._pumps.append(Pump(pipe, spec.log_file(rank), stream, prefix, labels, heading * (stream == 1)))
            self._pumps[-1].start()
        self._pumps = [pump for pump in self._pumps if pump.is_alive()]
        if worker.exit_code is not None:
            self.on_exit(worker)

    def vacate(self, rank: int) -> None:
        if worker := self.ranks.pop(rank, None):
            self.evict(rank, worker.incarnation)

    def keep_only(self, processes: Collection[tuple[int, int]]) -> None:
        """By rank and incarnation."""
        self.ranks = {rank: each for rank, each in self.ranks.items() if (rank, each.incarnation) in processes}
        self.evict_all_but([each for each in self._live.values() if (each.rank, each.incarnation) in processes])

    def evict_all_but(self, kept: Collection[Worker]) -> None:
        for worker in self._live.values():
            if worker.rank is not None and worker not in kept:
                linux.signal_group(worker.pid)

    def promote(self, rank: int, incarnation: int) -> None:
        """The process may be one that was started elsewhere."""
        if rank in self.ranks and self.ranks[rank].incarnation != incarnation:
            del self.ranks[rank]
        if worker := self._find(rank, incarnation):
            self.ranks[rank] = worker

    def evict(self, rank: int, incarnation: int, grace_s: float = 0) -> None:
        if grace_s:
            asyncio.get_running_loop().call_later(grace_s, self.evict, rank, incarnation)
        elif worker := self._find(rank, incarnation):
            linux.signal_group(worker.pid)

    def _find(self, rank: int, incarnation: int) -> Worker | None:
        return next(
            (each for each in self._live.values() if (each.rank, each.incarnation) == (rank, incarnation)), None
        )

    def traced_ranks(self) -> set[int]:
        return {rank for rank, worker in self.ranks.items() if worker.exit_code is None and linux.is_traced(worker.pid)}

    async def keep_spares(self, environment: Callable[[], dict[str, str]], quiet: asyncio.Event) -> None:
        """Forks only while `quiet` is set, as it would take processor time from a recovery."""
        pauses_s: list[float] = []
        while True:
            await quiet.wait()
            if len(self._spares) < self._spec.spares:
                spare = await self._fork()
                if spare.exit_code is None:
                    spare.tell(Instruction(environment()))
                    self._spares.append(spare)
                    pauses_s = list(_LESSONS_S)
                else:
                    self._discard(spare)
            else:
                self._changed.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pauses_s[0] if pauses_s else None):
                        await self._changed.wait()
                    continue
                if quiet.is_set():
                    pauses_s.pop(0)
                    self._show_spares_a_rank()

    def _show_spares_a_rank(self) -> None:
        if pid := next((each.pid for each in self.ranks.values() if each.exit_code is None), None):
            for spare in self._spares[:8]:  # those that are next
                spare.tell(Instruction(like=pid))

    def signal_ranks(self, number: int) -> None:
        for worker in self._live.values():
            if worker.rank is not None:
                linux.signal_group(worker.pid, number)

    async def ranks_ended(self) -> None:
        while any(worker.rank is not None for worker in self._live.values()):
            self._changed.clear()
            await self._changed.wait()

    async def close(self) -> None:
        """Returns when nothing that was started here is left."""
        self._template.kill()
        self._socket.close()
        for pid in self._live:
            linux.signal_group(pid)
        while children := linux.children():
            for pid in children:  # Those that left their process group have been adopted by now.
                os.kill(pid, signal.SIGKILL)
            self._changed.clear()
            await self._changed.wait()
        asyncio.get_running_loop().remove_signal_handler(signal.SIGCHLD)
        while self._shelves:
            os.close(self._shelves.pop())
        for pump in self._pumps:
            await asyncio.to_thread(pump.join)

    def _start_template(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        program = json.dumps(dataclasses.asdict(self._spec.program))
        python = os.environ.get("PYTHON_EXEC", sys.executable)
        with theirs:
            self._template = subprocess.Popen(
                [python, "-u", "-P", "-m", "ttp.agent.template", str(theirs.fileno()), "-1", program],
                env=self._spec.shared_environment() | {shelves.VARIABLE: " ".join(map(str, self._shelves))},
                pass_fds=[theirs.fileno(), *self._shelves],
                start_new_session=True,
            )

    async def _fork(self) -> Worker:
        async with self._forking:
            worker = await self._request_fork()
            if worker is None:
                self._socket.close()
                self._start_template()
                worker = await self._request_fork()
            if worker is None:
                raise TtpError("the process that does the program's imports keeps dying. Try the imports by hand.")
            self._live[worker.pid] = worker
            if worker.pid in self._unclaimed_exits:
                self._bury(worker, self._unclaimed_exits[worker.pid])
            self._unclaimed_exits.clear()
            return worker

    async def _request_fork(self) -> Worker | None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(self._socket, [b"fork"], [theirs.fileno(), *writers])
        for writer in writers:
            os.close(writer)
        ours.setblocking(False)
        if pid := await asyncio.get_running_loop().sock_recv(ours, 64):
            return Worker(int(pid), ours, list(readers))
        self._discard(Worker(0, ours, list(readers)))
        return None

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
                if pid in self._live:
                    self._bury(self._live[pid], code)
                elif pid == self._template.pid:
                    self._template.returncode = code
                elif self._forking.locked():
                    self._unclaimed_exits[pid] = code
        self._changed.set()

    def _bury(self, worker: Worker, code: int) -> None:
        del self._live[worker.pid]
        worker.exit_code = code
        linux.signal_group(worker.pid)  # its data loaders, which hold its sockets open
        with contextlib.suppress(OSError):
            self._socket.send(str(worker.pid).encode())
        if worker in self._spares:
            self._spares.remove(worker)
            self._discard(worker)
        elif worker.rank is not None:
            if worker is not self.ranks.get(worker.rank):
                self._forget_error(worker.pid, self._spec.error_file(worker.rank))
            self.on_exit(worker)

    @staticmethod
    def _forget_error(pid: int, file: Path) -> None:
        """An understudy's would be taken for that of the rank's own process."""
        with contextlib.suppress(OSError, ValueError):
            if json.loads(file.read_text()).get("pid") == pid:
                file.unlink()

    @staticmethod
    def _discard(worker: Worker) -> None:
        worker.socket.close()
        for pipe in worker.pipes:
            os.close(pipe)
