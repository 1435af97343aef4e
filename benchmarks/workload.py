"""What every system trains, and how each run is observed. A trial is described by BENCH_* variables."""

import hashlib
import os
import signal
import time
from pathlib import Path

import torch
from models import MODELS
from torch import nn

DIRECTORY = Path(os.environ["BENCH_DIR"])
MODEL = MODELS[os.environ["BENCH_MODEL"]]
FAULT, VICTIM = os.environ["BENCH_FAULT"], int(os.environ["BENCH_VICTIM"])
HANG_TIMEOUT_S = MODEL.hang_timeout_s if FAULT == "hang" else None
STEPS, BATCH = MODEL.steps, 64


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    hidden = [layer for _ in range(MODEL.depth) for layer in (nn.Linear(MODEL.width, MODEL.width), nn.ReLU())]
    model = nn.Sequential(nn.Linear(256, MODEL.width), nn.ReLU(), *hidden, nn.Linear(MODEL.width, 10))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def forward_and_backward(model: nn.Module, step: int, rank: int) -> None:
    generator = torch.Generator().manual_seed(step * 1000 + rank)
    inputs, labels = torch.randn(BATCH, 256, generator=generator), torch.randint(10, (BATCH,), generator=generator)
    loss = nn.functional.cross_entropy(model(inputs), labels)
    if FAULT != "none" and (rank, step) == (VICTIM, MODEL.fault_step) and not (DIRECTORY / "fired").exists():
        (DIRECTORY / "fired").touch()
        note("fault", rank, step)
        if FAULT in ("kill", "no-spare"):
            os.kill(os.getpid(), signal.SIGKILL)
        if FAULT == "hang":
            time.sleep(600)
        raise RuntimeError("injected")
    loss.backward()


def note(event: str, rank: int, value: object) -> None:
    with (DIRECTORY / "events").open("a") as events:
        events.write(f"{time.monotonic()} {event} {rank} {value}\n")


def note_result(model: nn.Module, rank: int) -> None:
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    note("weights", rank, hashlib.sha256(weights).hexdigest())
