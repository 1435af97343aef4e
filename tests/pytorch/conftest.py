import functools
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import warm
from filelock import FileLock
from plain import run_plain
from processes import BIN, SCRIPTS, Command, start_ttp, wait_until

from ttp.faults.spec import parse

RIG = SCRIPTS / "rig.py"


def results(directory, ranks):
    return [json.loads((directory / f"result-{rank}.json").read_text()) for rank in range(ranks)]


def _numbers(value):
    """`assert_close` takes no text, and no None."""
    if isinstance(value, dict):
        return {key: _numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_numbers(item) for item in value]
    return hash(value) if value is None or isinstance(value, str) else value


@dataclass
class Rig:
    directory: Path
    references: Path
    script: Path = RIG

    def reference(self, options="", ranks=4):
        """The directory of a fault-free run under plain PyTorch, made once for all tests."""
        hardware = os.environ["RIG_BACKEND"] if os.environ.get("RIG_DEVICE") == "cuda" else ""
        name = f"{self.script.stem}{hardware}{ranks}{re.sub('[ /]', '_', options)}"
        directory = self.references / name
        with FileLock(f"{directory}.lock"):
            if not (directory / "output").exists():
                directory.mkdir(exist_ok=True)
                arguments = [self.script, directory, "--plain", *options.split()]
                if options:
                    run_plain(directory / "log", ranks, *arguments)
                    (directory / "log").rename(directory / "output")
                    return directory
                # Files stand in for torchrun's TCP store, which would listen on every interface.
                flags = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={directory}/rdzv"]
                command = [BIN / "torchrun", *flags, f"--nproc-per-node={ranks}", *arguments]
                with Command(directory, *command, env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}) as run:
                    # Its status is not checked: stock gloo sometimes aborts while the interpreter shuts down.
                    run.process.wait()
                    (directory / "output").write_text(run.output)
        return directory

    def run(self, *faults, options="", flags=(), ranks=4, inject="", env=None):
        with self.start(*faults, options=options, flags=flags, ranks=ranks, inject=inject, env=env) as command:
            return command.finish()

    def start(self, *faults, options="", flags=(), ranks=4, inject="", env=None):
        arguments = [self.script, self.directory, *options.split(), *(f"--fault={fault}" for fault in faults)]
        # A test that follows the job's step hears of it sooner.
        env = ({"TTP_HEARTBEAT_INTERVAL": "0.1"} if (self.directory / "hold").exists() else {}) | (env or {})
        return start_ttp(self.directory, *flags, f"--inject={inject}", *arguments, ranks=ranks, env=env)

    def results(self, ranks=4):
        return results(self.directory, ranks)

    def expected(self, options="", ranks=4):
        return results(self.reference(options, ranks), ranks)

    def run_exactly(self, *faults, options="", flags=(), ranks=4, limit="", inject="", env=None, redone=1):
        """Asserts that every fault fired, and that every rank ends with the bits of the reference."""
        result = self.run(*faults, options=f"{options} {limit}", flags=flags, ranks=ranks, inject=inject, env=env)
        assert result.code == 0
        fired = {int(path.name.partition("-")[0]) for path in result.run_dir.glob("injected/*")}
        assert fired == set(range(len(parse(inject))))
        assert all((self.directory / f"fired-{number}").exists() for number in range(len(faults)))
        assert self.results(ranks) == self.expected(options, ranks)
        assert all(i["steps_redone"] <= redone and not i["inexact"] for i in result.incidents if i["recovered"])
        return result

    def allow(self, step):
        """The job waits inside this step."""
        (self.directory / "hold.new").write_text(str(step))
        (self.directory / "hold.new").replace(self.directory / "hold")

    def wait_inside(self, step, engine):
        """Until all ranks are held there, with no incident open."""
        wait_until((self.directory / f"held-{step}").exists, f"step {step}")
        wait_until(lambda: (status := engine.status()).step == step and status.stage == "training", "the controller")

    def assert_close(self, options, ranks=4, present=None):
        """Everything that these ranks ended with is the reference's, to within 1e-9."""
        for rank in range(ranks) if present is None else present:
            got, expected = (
                torch.load(each / f"state-{rank}.pt", "cpu")
                for each in (self.directory, self.reference(options, ranks))
            )
            torch.testing.assert_close(_numbers(got), _numbers(expected), rtol=0, atol=1e-9)

    def process_counts(self, ranks=4):
        return [len((self.directory / f"pids-{rank}").read_text().split()) for rank in range(ranks)]


@pytest.fixture(autouse=True)
def _warm_start(request, monkeypatch):
    if not (request.config.getoption("--thorough") or request.node.get_closest_marker("cold")):
        monkeypatch.setattr("processes.Launcher", warm.Launcher)


@pytest.fixture
def rig(tmp_path, tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    references = (base if worker_id == "master" else base.parent) / "references"
    references.mkdir(exist_ok=True)
    return Rig(tmp_path, references)


@pytest.fixture
def sharded(rig):
    return replace(rig, script=SCRIPTS / "sharded.py")


@functools.cache
def _has_gpu():
    """Asked in another process, so that this one takes no memory on it."""
    probe = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    return bool(torch.version.cuda) and subprocess.call(probe) == 0


@pytest.fixture
def hardware(request, monkeypatch):
    """The parameter is DEVICE:BACKEND. On the CPU, nccl is a stand-in."""
    device, backend = getattr(request, "param", "cuda:nccl").split(":")
    if device == "cuda" and not _has_gpu():
        pytest.skip("there is no GPU")
    monkeypatch.setenv("RIG_DEVICE", device)
    monkeypatch.setenv("RIG_BACKEND", backend)
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTS), prepend=os.pathsep)
    return device


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads
