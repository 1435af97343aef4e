"""Kubernetes, through kubectl. Its Job controller replaces the pods."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

import yaml

from ttp.errors import TtpError, UsageError
from ttp.storage.task_book import WORKER
from ttp.submit import manifests
from ttp.submit.description import Description
from ttp.submit.scheduler import PATIENT_START, Scheduler, State, call

_MAX_SECRET = 1 << 20
_FOLLOWED = 8  # indexes of each role whose output is shown
_ERRAND_S = 600


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Always quoted, as kubectl takes some plain words for numbers or truth values that PyYAML does not."""
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


class Kubernetes(Scheduler):
    @classmethod
    def complete(cls, job: Description) -> Description:
        if not job.image:
            raise UsageError("Kubernetes needs an image. Give --image one that has ttp and PyTorch installed.")
        run_dir = PurePosixPath(os.path.normpath(job.run_dir))
        if not any(run_dir.is_relative_to(volume.partition(":")[2]) for volume in job.volume):
            raise UsageError(
                f"{job.run_dir} is on no volume, so its checkpoints would go with the pods. Give --volume CLAIM:/PATH "
                "for a ReadWriteMany claim, and a --run-dir under that path."
            )
        return job.model_copy(update={"run_flags": (PATIENT_START, *job.run_flags)})

    def show(self) -> str:
        if (size := len(self.bundle.archive) + len(self.bundle.text())) > _MAX_SECRET:
            raise UsageError(
                f"the files to ship come to {size >> 10} KiB, and Kubernetes takes 1024. "
                "Put them in the image or on the volume, and name them with --env PYTHONPATH=..."
            )
        return yaml.dump_all(manifests.objects(self.bundle), Dumper=_Dumper, sort_keys=False, width=1 << 30)

    def submit(self) -> str:
        text = self.show()
        self._pin()
        self._kubectl("create", "--dry-run=server", "--filename=-", text=text)
        try:
            self._kubectl("create", "--filename=-", text=text)
        except TtpError:
            with contextlib.suppress(TtpError):
                self.cancel(self.bundle.name)
            raise
        return self.bundle.name

    def state(self, job_id: str) -> State:
        text = self._kubectl("get", f"job/{job_id}-{WORKER}", "--ignore-not-found", "--output=json")
        if not text:
            return State("cancelled", "its Job has been deleted", guessed=True)
        status = json.loads(text).get("status", {})
        holds = {
            each["type"]: each.get("message", "") for each in status.get("conditions", ()) if each["status"] == "True"
        }
        if "Complete" in holds or "Failed" in holds:
            return State("failed", holds["Failed"]) if "Failed" in holds else State("finished")
        ready = status.get("ready", 0)
        if not ready and (status.get("succeeded") or "FailureTarget" in holds):  # A pod on a dead node never ends.
            return State("failed", holds["FailureTarget"]) if "FailureTarget" in holds else State("finished")
        detail = "suspended" if "Suspended" in holds else f"{ready} of {self.job.workers} pods are up"
        return State("running" if ready else "pending", detail)

    def cancel(self, job_id: str) -> None:
        self._kubectl("delete", "jobs,services,secrets", f"--selector={manifests.LABEL}={job_id}", "--wait=false")

    def output(self, job_id: str) -> Iterator[str]:
        indexes = ",".join(map(str, range(_FOLLOWED)))
        selector = f"--selector={manifests.LABEL}={job_id},{manifests.INDEX_LABEL} in ({indexes})"
        newest: dict[str, str] = {}  # by pod: the time of its last line
        done: set[str] = set()
        while True:
            news = []
            for pod in json.loads(self._kubectl("get", "pods", selector, "--output=json"))["items"]:
                name, phase = pod["metadata"]["name"], pod["status"]["phase"]
                if phase == "Pending" or name in done:
                    continue
                since = newest.get(name, "")
                done.update([name] * (phase != "Running"))
                with contextlib.suppress(TtpError):  # Its node may be gone.
                    text = self._kubectl(
                        "logs", name, "--timestamps", "--request-timeout=10s", *[f"--since-time={since}"] * bool(since)
                    )
                    for moment, _, line in (each.partition(" ") for each in text.split("\n")[:-1]):
                        if moment > since:
                            news.append((moment, f"{line}\n"))
                            newest[name] = moment
            yield "".join(line for _, line in sorted(news, key=lambda each: each[0]))

    def run_near_files(self, arguments: Sequence[str]) -> str:
        name = f"{self.bundle.name}-read-{os.urandom(2).hex()}"
        self._kubectl("create", "--filename=-", text=json.dumps(manifests.errand(self.bundle, name, arguments)))
        try:
            deadline_s = time.monotonic() + _ERRAND_S
            while (phase := self._kubectl("get", f"pod/{name}", "--output=jsonpath={.status.phase}")) in (
                "Pending",
                "Running",
            ):
                if time.monotonic() > deadline_s:
                    raise TtpError(f"a pod to read the volume did not finish within {_ERRAND_S} s. Check the cluster.")
                time.sleep(1)
            text = self._kubectl("logs", name)
        finally:
            self._kubectl("delete", f"pod/{name}", "--wait=false")
        if phase != "Succeeded":
            raise TtpError(f"the pod that was to read the volume failed: {text.strip()}")
        return text

    def _pin(self) -> None:
        """So that the job is still found after kubectl has been pointed elsewhere."""
        config = json.loads(self._kubectl("config", "view", "--output=json"))
        name = self.job.context or config.get("current-context")
        contexts = {each["name"]: each["context"] for each in config.get("contexts") or ()}
        if name in contexts:
            namespace = self.job.namespace or contexts[name].get("namespace") or "default"
            self.job = self.job.model_copy(update={"context": name, "namespace": namespace})

    def _kubectl(self, *arguments: str, text: str = "") -> str:
        scope = {"context": self.job.context, "namespace": self.job.namespace}
        return call(["kubectl", *(f"--{name}={value}" for name, value in scope.items() if value), *arguments], text)
