"""The entry point of a job on Ray: runs each task in an actor, which Ray moves when its node is lost."""

import asyncio
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ttp.agent.linux import die_with_parent
from ttp.storage.task_book import WORKER
from ttp.submit.bundle import JOB, Bundle
from ttp.submit.description import Description, Resources
from ttp.submit.scheduler import FINAL_EXIT_CODES, Restarts, say, task_command

_POLL_S = 1
_QUIET_S = 10


class Runner:
    _process: asyncio.subprocess.Process | None = None

    async def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    async def run(self, python: str | None, role: str, index: int) -> int:
        command = [*task_command(python or sys.executable, os.getcwd(), role), f"--index={index}"]
        # Ray gives all the actor's CPUs to each process.
        variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        variables["TTP_TASK_HOST"] = ray.util.get_node_ip_address()
        self._process = await asyncio.create_subprocess_exec(*command, env=variables, preexec_fn=die_with_parent)
        return await self._process.wait()

    async def give_notice(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self._process:
                self._process.terminate()


class Driver:
    def __init__(self, job: Description) -> None:
        self._job, self._restarts = job, Restarts(job.max_replacements)
        self._running: dict[Any, str] = {}  # the node of each actor that has a task
        self._draining: set[str] = set()
        self._code: int | None = None

    async def run(self) -> int:
        job = self._job
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._end, 1, True)
        group = placement_group([self._needs(job.node)] * job.workers, strategy="STRICT_SPREAD")
        tasks = [
            self._keep(WORKER, index, job.node, PlacementGroupSchedulingStrategy(group, index))
            for index in range(job.workers)
        ]
        tasks += [self._keep(name, i, role) for name, role in job.side_roles.items() for i in range(role.count)]
        keeping = asyncio.gather(*tasks)
        ready = asyncio.ensure_future(group.ready())
        if not (await asyncio.wait([ready], timeout=_QUIET_S))[0]:
            say(f"waiting for {job.workers} separate nodes, each with {self._needs(job.node)} free")
        while self._code is None or self._running:
            await asyncio.wait([keeping], timeout=_POLL_S)
            if keeping.done():
                keeping.result()
                break
            self._watch_drains()
        keeping.cancel()
        return 1 if self._code is None else self._code

    async def _keep(self, role: str, index: int, resources: Resources, strategy: object = None) -> None:
        needs = self._needs(resources)
        options = {
            "num_cpus": needs.pop("CPU", 0),
            "num_gpus": needs.pop("GPU", 0),
            "memory": needs.pop("memory", None),
        }
        kind: Any = ray.remote(Runner)
        actor = kind.options(**options, resources=needs, max_restarts=-1, scheduling_strategy=strategy).remote()
        while True:
            node = await actor.node.options(max_task_retries=-1).remote()
            if self._code is not None:
                return
            if node in self._draining:  # The actor moves when the node has gone.
                await asyncio.sleep(_POLL_S)
                continue
            self._running[actor] = node
            try:
                code = await actor.run.remote(self._job.python, role, index)
            except ray.exceptions.RayActorError:
                code = None
            finally:
                del self._running[actor]
            if role == WORKER and code in FINAL_EXIT_CODES:
                self._end(code)
            if self._code is not None or code in FINAL_EXIT_CODES:
                return
            if not self._restarts.allow(code):
                say(f"{role} {index} is not started again, as --max-replacements is spent")
                if role == WORKER:
                    self._end(1, give_notice=True)
                return
            say(f"{role} {index} {'was lost' if code is None else f'exited with {code}'}; starting it again")

    def _needs(self, resources: Resources) -> dict[str, float]:
        needs = {"CPU": resources.cpus or 0, "GPU": resources.gpus, "memory": resources.memory_mib << 20}
        queue = {self._job.queue: 0.001} if self._job.queue else {}
        return {name: amount for name, amount in (needs | queue).items() if amount}

    def _watch_drains(self) -> None:
        """Ray has no public way to ask this; Ray Train asks in the same way."""
        with contextlib.suppress(AttributeError):
            draining = set(ray._private.state.state.get_draining_nodes())
            news, self._draining = draining - self._draining, draining
            for actor in (actor for actor, node in self._running.items() if node in news):
                actor.give_notice.remote()

    def _end(self, code: int, give_notice: bool = False) -> None:
        self._code = max(code, self._code or 0)
        for actor in self._running if give_notice else ():
            actor.give_notice.remote()


def main() -> None:
    job = Bundle.parse(Path(JOB).read_text()).job
    ray.init(logging_level="warning")
    sys.exit(asyncio.run(Driver(job).run()))


if __name__ == "__main__":
    main()
