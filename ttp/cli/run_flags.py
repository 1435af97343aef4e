"""What the flags of `ttp run` mean together."""

import os
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import click
from click.core import ParameterSource

from ttp.agent.spec import Console, NodeSpec, Program, RankSetting
from ttp.cli.berth import Berth, SlurmStep
from ttp.cli.meeting import Meeting
from ttp.cli.torchrun_flags import stream_masks
from ttp.core.roster import MAX_WORLD_SIZE
from ttp.errors import UsageError
from ttp.faults.spec import parse
from ttp.wire import addresses


@dataclass(frozen=True)
class RunFlags:
    nproc_per_node: int
    nnodes: tuple[int, int]
    rdzv_endpoint: str
    node_rank: int | None
    local_addr: str | None
    interface: str | None
    relay: bool | None
    rdzv_conf: dict[str, float]
    standalone: bool
    run_dir: Path | None
    spares: int
    inject: tuple[str, ...]
    rank_env: tuple[RankSetting, ...]
    log_format: str
    config: Path | None
    controller: str | None
    module: bool
    no_python: bool
    max_restarts: int
    log_dir: Path | None
    redirects: str
    tee: str
    local_ranks_filter: frozenset[int] | None
    role: str
    rdzv_id: str
    master_addr: str
    master_port: int | None
    signals_to_handle: list[signal.Signals]
    shutdown_timeout: float | None
    script: str
    arguments: tuple[str, ...]

    @classmethod
    def split(cls, options: Mapping[str, Any]) -> tuple[Self, dict[str, str | None]]:
        """The rest are settings of the controller."""
        rest = dict(options)
        return cls(**{field.name: rest.pop(field.name) for field in fields(cls)}), rest

    def program(self) -> Program:
        script = self.script
        if self.module and self.no_python:
            raise click.UsageError("--module runs Python and --no-python does not. Give only one of them.")
        if self.module:
            top = script.partition(".")[0]
            found = top and (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top) or "PYTHON_EXEC" in os.environ)
            if not found:
                raise click.UsageError(f"there is no module {script}. Check its name and the working directory.")
            return Program("module", script, self.arguments)
        if self.no_python:
            if not shutil.which(script):
                raise click.UsageError(
                    f"{script} is not an executable file or on PATH. Check its name and permissions."
                )
            return Program("executable", script, self.arguments)
        if not (Path(script).is_file() or Path(script, "__main__.py").is_file()):
            raise click.UsageError(f"there is no script {script}. Check the path, or use -m to run a module.")
        return Program("script", script, self.arguments)

    def under_srun(self) -> tuple[Self, Berth | None]:
        """Slurm's tasks are the nodes, unless the flags say where those meet."""
        if self.standalone or self.controller or self.rdzv_endpoint or _is_given("master_addr"):
            return self, None
        step = SlurmStep.find()
        if not step or step.tasks <= 1 or (_is_given("nnodes") and self.nnodes == (1, 1)):
            return self, None
        nnodes = self.nnodes if _is_given("nnodes") else (step.tasks, step.tasks)
        if step.tasks < nnodes[0]:
            raise click.UsageError(
                f"srun has started {step.tasks} tasks, and --nnodes is {nnodes[0]}. Make them agree."
            )
        berth, run_dir = step.berth(self.run_dir, addresses.chosen(self.local_addr, self.interface))
        berth.enter()
        return replace(self, nnodes=nnodes, run_dir=run_dir), berth

    def check(self, settings: Mapping[str, object]) -> None:
        most_nodes = self.nnodes[1]
        if self.controller and not self.run_dir:
            raise click.UsageError("--controller needs that controller's credentials. Give its --run-dir too.")
        for name, value in {**settings, "config": self.config, "max_restarts": self.max_restarts}.items():
            if self.controller and value:
                raise click.UsageError(
                    f"--{name.replace('_', '-')} needs ttp run's own controller. Drop it, or --controller."
                )
        if most_nodes * self.nproc_per_node > MAX_WORLD_SIZE:
            raise click.UsageError(f"a job may have {MAX_WORLD_SIZE} ranks. Lower --nnodes or --nproc-per-node.")
        if self.standalone and most_nodes > 1:
            raise click.UsageError("--standalone is for one node. Drop it, or --nnodes.")
        if most_nodes > 1 and not self.run_dir:
            raise click.UsageError(
                "the nodes must share their checkpoints. Give all one --run-dir on a shared file system."
            )
        check_ranks(self.rank_env, most_nodes * self.nproc_per_node)

    def meeting(self, berth: Berth | None) -> Meeting:
        if berth:
            return Meeting.at(berth, self.nnodes, self.rdzv_conf["join_timeout"])
        endpoint = "" if self.standalone or not self.run_dir else self.rdzv_endpoint
        master = self.master_addr, self.master_port
        return Meeting.plan(self.nnodes, self.node_rank, self.controller, endpoint, master)

    def node_spec(self, program: Program, meeting: Meeting, berth: Berth | None) -> NodeSpec:
        ranks, fixed_size = self.nproc_per_node, self.nnodes[0] == self.nnodes[1]
        local_host = meeting.local_host(self.local_addr, self.interface)
        run_dir = (self.run_dir or Path("ttp-runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")).absolute()
        masks = stream_masks(self.redirects, ranks, "--redirects"), stream_masks(self.tee, ranks, "--tee")
        injections = (os.environ.get("TTP_INJECT", ""), *self.inject)
        node_rank = self.node_rank
        # In the scheduler's order, which follows the network's. Later ones take whichever place is free.
        if berth and node_rank is None and fixed_size and berth.index < berth.workers:
            node_rank = berth.index
        return NodeSpec(
            program,
            ranks,
            run_dir,
            log_dir=(self.log_dir or run_dir / "logs").absolute(),
            spares=self.spares,
            console=Console(*masks, self.local_ranks_filter, as_json=self.log_format == "json"),
            role=self.role,
            run_id=self.rdzv_id,
            world_size=self.nnodes[1] * ranks * fixed_size,
            node_rank=node_rank,
            local_host=local_host,
            master=meeting.master(local_host, self.master_addr, self.master_port),
            join_timeout_s=self.rdzv_conf["join_timeout"],
            relay=self.relay,
            max_restarts=self.max_restarts,
            shutdown_timeout_s=self.shutdown_timeout,
            injections=tuple(each.text for text in injections for each in parse(text)),
            started=time.time(),
            rank_settings=self.rank_env,
        )


def check_ranks(settings: Sequence[RankSetting], world_size: int) -> None:
    for setting in settings:
        if (last := max(span[-1] for span in setting.ranks)) >= world_size:
            raise UsageError(f"--rank-env names rank {last}, and the job has {world_size} ranks. Count them from 0.")


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT
