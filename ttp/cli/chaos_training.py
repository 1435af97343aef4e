"""The job that `ttp chaos` torments, and the same job under plain DDP.

`protected DIRECTORY` trains until DIRECTORY/enough exists. `plain DIRECTORY STEPS` trains that many steps.
"""

import hashlib
import itertools
import json
import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ttp.torch

_RANKS = 4


class Training:
    def __init__(self, rank: int) -> None:
        torch.manual_seed(0)
        samples = TensorDataset(torch.randn(4096, 32), torch.randint(8, (4096,)), torch.arange(4096))
        layers = [nn.Linear(32, 192), nn.BatchNorm1d(192), nn.ReLU(), nn.Dropout(0.1), nn.Linear(192, 192), nn.ReLU()]
        self.model = DistributedDataParallel(nn.Sequential(*layers, nn.Linear(192, 8)), bucket_cap_mb=0.1)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, total_iters=5000)
        self.sampler: DistributedSampler[Any] = DistributedSampler(samples)
        self.loader = DataLoader(samples, 16, sampler=self.sampler, num_workers=1)
        self.seen = {"samples": b""}
        self._rank = rank
        torch.manual_seed(rank)

    def backward(self, batch: list[torch.Tensor]) -> None:
        inputs, labels, indices = batch
        self.seen["samples"] = hashlib.sha256(self.seen["samples"] + indices.numpy().tobytes()).digest()
        nn.functional.cross_entropy(self.model(inputs), labels).backward()

    def update(self) -> None:
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()

    def report(self, steps: int) -> None:
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        tensors = [*self.model.state_dict().values(), *moments, torch.get_rng_state()]
        digest = hashlib.sha256(self.seen["samples"] + b"".join(tensor.numpy().tobytes() for tensor in tensors))
        _tell(rank=self._rank, steps=steps, digest=digest.hexdigest())


def protected(directory: Path) -> None:
    # gloo keeps a communicator that was cut at a bad moment until this timeout, which must fit into the run.
    job = ttp.torch.init(timeout=timedelta(seconds=20))
    _tell(rank=job.rank, pid=os.getpid())
    training, progress = Training(job.rank), {"enough": False}
    job.protect(model=training.model, optimizer=training.optimizer, scheduler=training.scheduler, progress=progress)
    job.protect(seen=training.seen, per_rank=True)
    for step in job.steps(10**9, data=training.loader):
        if progress["enough"]:
            break
        with step:
            training.backward(step.batches[0])
            enough = torch.tensor(int((directory / "enough").exists()))
            dist.all_reduce(enough)
            progress["enough"] = bool(enough)
            training.update()
    training.report(job.step)


def plain(rank: int, directory: Path, steps: int) -> None:
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=_RANKS)
    training = Training(rank)
    epochs = (training.sampler.set_epoch(epoch) or training.loader for epoch in itertools.count())  # type: ignore[func-returns-value]
    for batch in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        training.backward(batch)
        training.update()
    training.report(steps)
    dist.barrier()
    os._exit(0)  # gloo sometimes aborts while the interpreter shuts down.


def _tell(**facts: object) -> None:
    os.write(1, (json.dumps(facts) + "\n").encode())


if __name__ == "__main__":
    if sys.argv[1] == "plain":
        import torch._dynamo  # once, and not in each process

        arguments = (Path(sys.argv[2]), int(sys.argv[3]))
        torch.multiprocessing.start_processes(plain, arguments, _RANKS, start_method="fork")
    else:
        protected(Path(sys.argv[2]))
