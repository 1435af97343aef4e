"""What to run on this node, and the environment that torchrun would give it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Program:
    kind: Literal["script", "module", "executable"]
    target: str
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Instruction:
    """From the launcher to a worker that has no rank yet."""

    environment: dict[str, str] = field(default_factory=dict)
    start: bool = False  # or else go on waiting, as a spare
    afresh: bool = False  # in a new interpreter
    like: int = 0  # the pid of a rank, whose pages it is to copy


@dataclass(frozen=True)
class Console:
    """Which output reaches the console. Streams are masks by local rank: 1 is stdout and 2 is stderr."""

    redirects: dict[int, int] = field(default_factory=dict)
    tee: dict[int, int] = field(default_factory=dict)
    only_ranks: frozenset[int] | None = None
    as_json: bool = False

    def prefix(self, role: str, rank: int, stream: int) -> str | None:
        """None if the stream goes to the log alone."""
        if self.only_ranks is not None and rank not in self.only_ranks:
            return None
        if self.tee.get(rank, 0) & stream:
            return f"[{role}{rank}]:"
        return None if self.redirects.get(rank, 0) & stream else ""


@dataclass(frozen=True)
class RankSetting:
    ranks: tuple[range, ...]
    name: str
    value: str


@dataclass(frozen=True)
class NodeSpec:
    program: Program
    ranks: int  # on this node
    run_dir: Path
    log_dir: Path
    spares: int = 1
    console: Console = field(default_factory=Console)
    role: str = "default"
    run_id: str = "none"
    world_size: int = 0  # until the controller has said, if the number of nodes is open
    node_rank: int | None = None
    local_host: str = "127.0.0.1"
    master: str = ""  # MASTER_ADDR and MASTER_PORT, should this node get rank 0
    join_timeout_s: float = 600
    relay: bool | None = None  # None for only in a large job
    max_restarts: int = 0
    restart_count: int = 0
    shutdown_timeout_s: float | None = None
    injections: tuple[str, ...] = ()
    started: float = 0  # on time.time()
    rank_settings: tuple[RankSetting, ...] = ()

    def log_file(self, rank: int) -> Path:
        return self.log_dir / f"rank-{rank}.log"

    def error_file(self, rank: int) -> Path:
        return self.log_dir / f"rank-{rank}.error.json"

    def shared_environment(self) -> dict[str, str]:
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1} | ({"OMP_NUM_THREADS": 1} if self.ranks > 1 else {})
        fixed = {
            "WORLD_SIZE": self.world_size,
            "LOCAL_WORLD_SIZE": self.ranks,
            "ROLE_WORLD_SIZE": self.world_size,
            "GROUP_WORLD_SIZE": self.world_size // self.ranks,
            "ROLE_NAME": self.role,
            "TORCHELASTIC_RUN_ID": self.run_id,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
            "TORCHELASTIC_RESTART_COUNT": self.restart_count,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "TTP_RUN_DIR": self.run_dir,
            "TTP_LOCAL_ADDR": self.local_host,
        }
        if self.injections:
            fixed["TTP_INJECT"] = ";".join(self.injections)
        fixed["TTP_STARTED"] = self.started
        return {name: str(value) for name, value in (defaults | dict(os.environ) | fixed).items()}

    def own_environment(self, rank: int) -> dict[str, str]:
        return {each.name: each.value for each in self.rank_settings if any(rank in span for span in each.ranks)}

    def rank_environment(self, rank: int, incarnation: int, master: str) -> dict[str, str]:
        host, _, port = master.rpartition(":")
        node, local = divmod(rank, self.ranks)
        values = (rank, local, rank, node, host, port, incarnation, self.error_file(rank))
        return dict(zip(RANK_VARIABLES, map(str, values), strict=True))


RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT"),
    *("TTP_INCARNATION", "TORCHELASTIC_ERROR_FILE"),
)
