"""The entry point of a job on Ray: runs each task in an actor, which Ray moves when its node is lost."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ttp.agent.linux import die_with_parent
from ttp.storage.task_book import WORKER
from ttp.submit.bundle import ARCHIVE, JOB, Bundle
from ttp.submit.description import Resources
from ttp.submit.endings import RETRY_EXIT_CODE, Restarts, Results
from ttp.submit.scheduler import say, task_command

_POLL_S = 1
_QUIET_S = 10


class Runner:
    def __init__(self, bundle: Bundle, role: str, index: int) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="ttp-")
        self._bundle, python = bundle, bundle.job.python or sys.executable
        self._command = [*task_command(python, self._directory.name, role), f"--index={index}"]
        self._process: asyncio.subprocess.Process | None = None

    async def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    async def run(self) -> int:
        """The driver may call again, after a break in the network, while the task still runs."""
        if self._process is None or self._process.returncode is not None:
            # Ray gives all the actor's CPUs to each process.
            variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
            variables["TTP_TASK_HOST"] = ray.util.get_node_ip_address()
            try:
                (directory := Path(self._directory.name)).mkdir(mode=0o700, exist_ok=True)
                self._bundle.write(directory)
                self._process = await asyncio.create_subprocess_exec(
                    *self._command, cwd=directory, env=variables, preexec_fn=die_with_parent
                )
            except OSError as error:
                say(f"cannot run {self._command[0]} on {variables['TTP_TASK_HOST']}: {error.strerror}. Check --python")
                return RETRY_EXIT_CODE
        try:
            return await self._process.wait()
        finally:
            self._directory.cleanup()

    async def give_notice(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self._process:
                self._process.terminate()


class Driver:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._job = ray.put(bundle), bundle.job
        self._results = Results(self._job.grace)
        self._running: dict[Any, tuple[str, str]] = {}  # the role and node of each actor that has a task
        self._draining: set[str] = set()
        self._code: int | None = None

    async def run(self) -> int:
        job, replacements = self._job, Restarts(self._job.max_replacements)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stop)
        group = placement_group([self._needs(job.node)] * job.workers, strategy="STRICT_SPREAD")
        workers = asyncio.gather(
            *(
                self._keep(WORKER, index, job.node, replacements, PlacementGroupSchedulingStrategy(group, index))
                for index in range(job.workers)
            )
        )
        roles = [
            asyncio.create_task(self._keep(name, index, role, Restarts(job.max_replacements)))
            for name, role in job.side_roles.items()
            for index in range(role.count)
        ]
        while self._code is None and not (await asyncio.wait([workers], timeout=_POLL_S))[0]:
            self._watch_drains()
            self._judge()
        self._judge()
        if self._code is None:
            self._stop()
        deadline_s = time.monotonic() + job.grace  # A frozen task would never end.
        while self._running and time.monotonic() < deadline_s:
            await asyncio.sleep(_POLL_S / 4)
        self._judge()
        workers.cancel()
        for task in roles:
            task.cancel()
        return self._code or 0

    async def _keep(
        self, role: str, index: int, resources: Resources, restarts: Restarts, strategy: object = None
    ) -> None:
        needs = self._needs(resources)
        options = {"num_cpus": resources.cpus or 0, "num_gpus": resources.gpus, "memory": needs.get("memory")}
        options["resources"] = {name: needs[name] for name in filter(None, [self._job.queue])}  # type: ignore[assignment]
        kind: Any = ray.remote(Runner)
        actor, name = None, f"{role} {index}"
        while self._code is None:
            actor = actor or kind.options(**options, max_restarts=-1, scheduling_strategy=strategy).remote(
                self._bundle, role, index
            )
            code, began_s = None, time.monotonic()
            try:
                placed = asyncio.ensure_future(actor.node.options(max_task_retries=-1).remote())
                if not (await asyncio.wait([placed], timeout=_QUIET_S))[0] and index in (0, self._job.workers - 1):
                    apart = f", on {self._job.workers} separate nodes" * (role == WORKER)
                    say(f"{name} is waiting for Ray to find it {needs or 'a node'}{apart}")
                if (node := await placed) in self._draining or self._code is not None:
                    await asyncio.sleep(_POLL_S)  # The actor moves when the node has gone.
                    continue
                self._running[actor], began_s = (role, node), time.monotonic()
                code = await actor.run.remote()
            except ray.exceptions.RayError as error:
                say(f"{name} was lost: {type(error).__name__}")
                if actor not in self._running:  # Ray has given up on it.
                    actor = None
            self._running.pop(actor, None)
            if role == WORKER:
                self._results.add(code, time.monotonic())
            verdict = restarts.judge(name, code, time.monotonic() - began_s)
            if verdict.text and self._code is None:
                say(verdict.text)
            if not verdict.again:
                return

    def _needs(self, resources: Resources) -> dict[str, float]:
        needs = {"CPU": resources.cpus or 0, "GPU": resources.gpus, "memory": resources.memory_mib << 20}
        queue = {self._job.queue: 0.001} if self._job.queue else {}
        return {name: amount for name, amount in (needs | queue).items() if amount}

    def _watch_drains(self) -> None:
        """Ray has no public way to ask this; Ray Train asks in the same way."""
        with contextlib.suppress(AttributeError, ray.exceptions.RayError):
            draining = set(ray._private.state.state.get_draining_nodes())
            news, self._draining = draining - self._draining, draining
            for actor in (actor for actor, (_, node) in self._running.items() if node in news):
                actor.give_notice.remote()

    def _judge(self) -> None:
        running = sum(role == WORKER for role, _ in self._running.values())
        if (code := self._results.of_job(running, time.monotonic())) is not None:
            self._code = max(code, self._code or 0)

    def _stop(self) -> None:
        self._code = 1
        for actor in self._running:
            actor.give_notice.remote()


def main() -> None:
    bundle = replace(Bundle.parse(Path(JOB).read_text()), archive=Path(ARCHIVE).read_bytes())
    ray.init(logging_level="warning")
    sys.exit(asyncio.run(Driver(bundle).run()))


if __name__ == "__main__":
    main()
