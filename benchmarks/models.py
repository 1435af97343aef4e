"""The MLPs that the benchmark trains."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    width: int
    depth: int
    fault_step: int  # late enough for every system's standby to be warm
    torchft_timeout_s: float  # it must cover a step and a transfer of the state
    hang_timeout_s: float = 1  # for every system, when the fault is a hang

    @property
    def steps(self) -> int:
        return self.fault_step + 5


MODELS = {
    "small": Model(512, 1, 100, 0.25),  # 0.4 M parameters
    "deep": Model(64, 150, 30, 0.5),  # 0.6 M in 304 tensors
    "large": Model(2048, 5, 8, 2, 2),  # 21.5 M: 260 MB with the optimizer's state
}
