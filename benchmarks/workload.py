"""What every system trains, and how each run is observed. A trial is described by BENCH_* variables."""

import hashlib
import itertools
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from models import MODELS
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

DIRECTORY = Path(os.environ["BENCH_DIR"])
MODEL = MODELS[os.environ["BENCH_MODEL"]]
RANKS = int(os.environ.get("BENCH_RANKS", 4))
FAULT, VICTIM = os.environ["BENCH_FAULT"], int(os.environ["BENCH_VICTIM"])
HANG_TIMEOUT_S = MODEL.hang_timeout_s if FAULT == "hang" else None
DEVICE = os.environ.get("BENCH_DEVICE", "cpu")
BACKEND = "nccl" if DEVICE == "cuda" else "gloo"
STEPS, BATCH = MODEL.steps, 64
_CHECKPOINT = DIRECTORY / "checkpoint"


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    time.sleep(MODEL.set_up_s)
    torch.manual_seed(0)
    if DEVICE == "cuda":
        _take_gpu(int(os.environ["RANK"]))
    model = nn.Sequential(*_layers(MODEL.width, MODEL.depth)).to(DEVICE)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def _layers(width: int, depth: int) -> list[nn.Module]:
    """From 256 features to 10 classes."""
    if MODEL.family == "transformer":
        blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(depth)]
        return [nn.Unflatten(1, (8, 32)), nn.Linear(32, width), *blocks, nn.Flatten(), nn.Linear(8 * width, 10)]
    if MODEL.family == "convolutional":
        blocks = [
            nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
            for channels in (1, *[width] * depth)
        ]
        return [nn.Unflatten(1, (1, 16, 16)), *blocks, nn.Flatten(), nn.Linear(256 * width, 10)]
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return [nn.Linear(256, width), nn.ReLU(), *hidden, nn.Linear(width, 10)]


def loader(first: int | None = None) -> DataLoader:
    """A restart passes over the indices before step `first`, and loads none of them."""
    samples = range(MODEL.samples)
    sampler = DistributedSampler(samples)
    if first is None:
        return DataLoader(samples, BATCH, sampler=sampler)
    return DataLoader(samples, BATCH, sampler=list(sampler)[first * BATCH :])


def _take_gpu(rank: int) -> None:
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):  # NCCL lets different hosts share one.
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def join_torchrun() -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    # Without the prefix, restarted ranks read the addresses of the previous round.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group(BACKEND, store=store, rank=rank, world_size=world_size)


def load(net: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """The step to go on from."""
    if not _CHECKPOINT.exists():
        return 0
    saved = torch.load(_CHECKPOINT)
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return saved["next"]


def train_plainly(model: nn.Module, optimizer: torch.optim.Optimizer, first: int, *, saving: bool) -> None:
    rank = dist.get_rank()
    if HANG_TIMEOUT_S:  # Only now, as the ranks may start further apart than this.
        dist.group.WORLD.set_timeout(timedelta(seconds=HANG_TIMEOUT_S))
    batches = loader(first) if MODEL.samples else itertools.repeat(None)
    for step, samples in zip(range(first, STEPS), batches, strict=False):
        forward_and_backward(model, step, rank, samples)
        if "--barrier" in sys.argv:
            dist.barrier()
        optimizer.step()
        optimizer.zero_grad()
        note("commit", rank, step)
        if rank == 0 and saving:
            state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "next": step + 1}
            torch.save(state, f"{_CHECKPOINT}.new")
            os.replace(f"{_CHECKPOINT}.new", _CHECKPOINT)
    note_result(model, rank)
    dist.barrier()


def forward_and_backward(model: nn.Module, step: int, rank: int, samples: torch.Tensor | None = None) -> None:
    loss_of(model, step, rank, samples).backward()


def loss_of(model: nn.Module, step: int, rank: int, samples: torch.Tensor | None = None) -> torch.Tensor:
    generator = torch.Generator().manual_seed(step * 1000 + rank if samples is None else int(samples.sum()))
    inputs, labels = torch.randn(BATCH, 256, generator=generator), torch.randint(10, (BATCH,), generator=generator)
    loss = nn.functional.cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE))
    if MODEL.wait_s:
        time.sleep(MODEL.wait_s)
    number, rest = divmod(step, MODEL.fault_step)
    due = FAULT != "none" and number and not rest and rank == (VICTIM + number - 1) % RANKS
    if due and number <= MODEL.faults and not (DIRECTORY / f"fired-{number}").exists():
        (DIRECTORY / f"fired-{number}").touch()
        note("fault", rank, step)
        if FAULT in ("kill", "no-spare", "last-save"):
            os.kill(os.getpid(), signal.SIGKILL)
        if FAULT == "hang":
            time.sleep(600)
        raise RuntimeError("injected")
    return loss


def note(event: str, rank: int, value: object) -> None:
    if DEVICE == "cuda" and event == "commit":
        torch.cuda.synchronize()
    with (DIRECTORY / "events").open("a") as events:
        events.write(f"{time.monotonic()} {event} {rank} {value}\n")


def note_result(model: nn.Module, rank: int) -> None:
    weights = b"".join(parameter.detach().cpu().numpy().tobytes() for parameter in model.parameters())
    note("weights", rank, hashlib.sha256(weights).hexdigest())
