"""What the benchmarks train, and when the faults come."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    width: int
    depth: int
    fault_step: int  # late enough for every system's standby to be warm
    peer_timeout_s: float  # it must cover a step and a transfer of the state
    hang_timeout_s: float = 1  # for every system, when the fault is a hang
    faults: int = 1  # that many steps apart
    set_up_s: float = 0
    wait_s: float = 0  # in each step, as for a GPU
    family: str = "mlp"
    samples: int = 0  # in an epoch of a shuffling loader; with none, there is no loader

    @property
    def steps(self) -> int:
        return self.fault_step * self.faults + (3 if self.faults == 1 else 15)


MODELS = {
    "tiny": Model(170, 1, 150, 0.25, faults=3),  # 1 MB with the optimizer's state
    "small": Model(512, 1, 100, 0.25, faults=5),  # 0.4 M parameters
    "once": Model(512, 1, 100, 0.25),
    "steady": Model(512, 1, 300, 0.25),
    "deep": Model(64, 150, 30, 0.5),  # 0.6 M in 304 tensors
    "deeper": Model(16, 1000, 8, 2),  # 2,004 tensors
    "large": Model(2048, 5, 8, 2, 2),  # 21.5 M: 260 MB with the optimizer's state
    "huge": Model(4096, 10, 4, 12, 12),  # 2 GB
    "transformer": Model(64, 2, 30, 0.5, faults=3, family="transformer"),
    "convolutional": Model(16, 2, 30, 0.5, faults=3, family="convolutional"),
    "slow-set-up": Model(512, 1, 400, 0.25, set_up_s=5),
    "long-epoch": Model(64, 1, 3000, 0.25, samples=800_000),  # 3,125 steps on four ranks
    "long-step": Model(512, 1, 50, 0.5, wait_s=0.18),
}
