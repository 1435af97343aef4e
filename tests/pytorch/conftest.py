import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock
from processes import BIN, ROOT, SCRIPTS, Command, start_ttp

from ttp.faults.spec import parse

RIG = SCRIPTS / "rig.py"
FORKING_TORCHRUN = ROOT / "benchmarks" / "forking_torchrun.py"  # starts sooner


def results(directory, ranks):
    return [json.loads((directory / f"result-{rank}.json").read_text()) for rank in range(ranks)]


@dataclass
class Rig:
    directory: Path
    references: Path

    def reference(self, options="", ranks=4):
        """The directory of a fault-free run under plain torchrun, made once for all tests."""
        directory = self.references / f"{ranks}{options.replace(' ', '_')}"
        with FileLock(f"{directory}.lock"):
            if not (directory / "output").exists():
                directory.mkdir(exist_ok=True)
                forking = [sys.executable, FORKING_TORCHRUN, "--start-method=fork", "--run-path"]
                # Files stand in for torchrun's TCP store, which would listen on every interface.
                flags = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={directory}/rdzv"]
                command = [*(forking if options else [BIN / "torchrun"]), *flags, f"--nproc-per-node={ranks}"]
                env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
                with Command(directory, *command, RIG, directory, "--plain", *options.split(), env=env) as run:
                    # Its status is not checked: stock gloo sometimes aborts while the interpreter shuts down.
                    run.process.wait()
                    (directory / "output").write_text(run.output)
        return directory

    def run(self, *faults, options="", flags=(), ranks=4, inject="", env=None):
        with self.start(*faults, options=options, flags=flags, ranks=ranks, inject=inject, env=env) as command:
            return command.finish()

    def start(self, *faults, options="", flags=(), ranks=4, inject="", env=None):
        arguments = [RIG, self.directory, *options.split(), *(f"--fault={fault}" for fault in faults)]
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

    def process_counts(self, ranks=4):
        return [len((self.directory / f"pids-{rank}").read_text().split()) for rank in range(ranks)]


@pytest.fixture
def rig(tmp_path, tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    references = (base if worker_id == "master" else base.parent) / "references"
    references.mkdir(exist_ok=True)
    return Rig(tmp_path, references)
