"""Ray, through its Jobs API. The job's entry point is `ray_driver`."""

import asyncio
import contextlib
import json
import logging
import math
import os
import queue
import shlex
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ttp.errors import TtpError, UsageError
from ttp.submit.description import Description
from ttp.submit.scheduler import Scheduler, State

_WORDS = {"PENDING": "pending", "RUNNING": "running", "SUCCEEDED": "finished", "STOPPED": "cancelled"}
_ERRAND_S = 600


class Ray(Scheduler):
    _connected: Any = None

    @classmethod
    def complete(cls, job: Description) -> Description:
        if job.image:
            raise UsageError("Ray runs a job in its own nodes' image. Leave --image out, and install ttp there.")
        if not os.path.isabs(job.run_dir):
            raise UsageError(f"{job.run_dir} means nothing on Ray's nodes. Give --run-dir an absolute, shared path.")
        address = job.address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
        if address and address != "auto" and "://" not in address:
            raise UsageError(f"{address} is no URL. Give --address that of Ray's dashboard, as in http://head:8265.")
        return job.model_copy(
            update={"address": address or "http://127.0.0.1:8265", "workdir": job.workdir or job.run_dir}
        )

    def show(self) -> str:
        return self.bundle.as_comment() + json.dumps(self._request("."), indent=1) + "\n"

    def submit(self) -> str:
        with tempfile.TemporaryDirectory() as directory, self._client() as client:
            self.bundle.write(Path(directory))
            return str(client.submit_job(**self._request(directory)))

    def state(self, job_id: str) -> State:
        with self._client() as client:
            info = client.get_job_info(job_id)
        word: Any = _WORDS.get(info.status, "failed")
        return State(word, (info.message or "").partition(", last available logs")[0] * (word == "failed"))

    def cancel(self, job_id: str) -> None:
        with self._client() as client:
            client.stop_job(job_id)

    def output(self, job_id: str) -> Iterator[str]:
        pieces: queue.SimpleQueue[str] = queue.SimpleQueue()

        async def tail(client: Any) -> None:
            with contextlib.suppress(Exception):  # The whole log is then fetched each time.
                async for piece in client.tail_job_logs(job_id):
                    pieces.put(piece)

        with self._client() as client:
            (tailing := threading.Thread(target=asyncio.run, args=(tail(client),), daemon=True)).start()
        position, held = 0, ""
        while tailing.is_alive() and not self.state(job_id).ended:
            text, newline, held = (held + "".join(pieces.get() for _ in range(pieces.qsize()))).rpartition("\n")
            position += len(text + newline)
            yield text + newline
        while True:
            with self._client() as client:
                news = "".join(client.get_job_logs(job_id)[position:].rpartition("\n")[:2])
            position += len(news)
            yield news

    def run_near_files(self, arguments: Sequence[str]) -> str:
        command = shlex.join([self.job.python or "python", "-P", "-m", "ttp", *arguments])
        with self._client() as client:
            errand = client.submit_job(entrypoint=f"exec {command}", entrypoint_num_cpus=0.01)
            try:
                deadline_s = time.monotonic() + _ERRAND_S
                while not (state := self.state(errand)).ended and time.monotonic() < deadline_s:
                    time.sleep(0.5)
                text = str(client.get_job_logs(errand))
            finally:
                client.delete_job(errand) if self.state(errand).ended else client.stop_job(errand)
        if state.word != "finished":
            raise TtpError(f"the job that was to read the run directory is {state.word}: {text.strip()}")
        # Ray writes lines of its own into the same log.
        return "".join(f"{line}\n" for line in text.split("\n") if line.startswith(("[", "{")))

    def _request(self, directory: str) -> dict[str, Any]:
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(self.job.grace)), "RAY_DEDUP_LOGS": "0"}
        variables["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"
        return {
            "submission_id": self.bundle.name,
            "entrypoint": "exec python -P -m ttp.submit.ray_driver",
            "runtime_env": {"working_dir": directory, "env_vars": variables},
        }

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            from ray.job_submission import JobSubmissionClient
        except ImportError:
            raise UsageError('Ray is not installed here. Install it with: pip install "ray[default]"') from None
        for name in (
            "dashboard.modules.dashboard_sdk",
            "_private.runtime_env.packaging",
            "_common.runtime_env.packaging",
        ):
            logging.getLogger(f"ray.{name}").setLevel(logging.WARNING)
        for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"):  # The client would prefer these to its argument.
            os.environ.pop(name, None)
        try:
            self._connected = self._connected or JobSubmissionClient(self.job.address)
            yield self._connected
        except (OSError, RuntimeError, ValueError) as error:
            raise TtpError(f"Ray at {self.job.address} failed: {str(error).rstrip('.')}. Check --address.") from None
