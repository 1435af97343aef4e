"""What `ttp demo` trains: a small transformer, on the text of Python's own language reference.

As `python -m ttp.cli.demo_training plain STEPS DIRECTORY` it runs stock DDP on four processes of its own.
"""

import hashlib
import itertools
import json
import os
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ttp.torch

CONTEXT, WIDTH = 48, 64


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.1, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.layers(self.characters(text[:, :-1]) + self.positions.weight, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


class Training:
    def __init__(self, steps: int) -> None:
        torch.manual_seed(dist.get_rank())
        text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
        passages = TensorDataset(text.long().unfold(0, CONTEXT + 1, CONTEXT))
        self.loader = DataLoader(passages, batch_size=8, sampler=DistributedSampler(passages))
        self.model = DistributedDataParallel(Transformer())
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.01, total_steps=steps)
        _tell(pid=os.getpid())

    def step(self, index: int, text: torch.Tensor) -> None:
        loss = self.model(text)
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        if dist.get_rank() == 0:
            _tell(step=index + 1, loss=loss.item())

    def tell_weights(self) -> None:
        weights = b"".join(parameter.detach().numpy().tobytes() for parameter in self.model.parameters())
        _tell(weights=hashlib.sha256(weights).hexdigest())


def _tell(**news: object) -> None:
    os.write(1, json.dumps({"rank": dist.get_rank(), **news}).encode() + b"\n")


def train_plain(rank: int, steps: int, directory: str) -> None:
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=4)
    training = Training(steps)
    for index, (text,) in enumerate(itertools.islice(training.loader, steps)):
        training.step(index, text)
    training.tell_weights()
    dist.barrier()


def train_protected(steps: int, error_rank: int, error_step: int) -> None:
    job = ttp.torch.init()
    training = Training(steps)
    job.protect(model=training.model, optimizer=training.optimizer, scheduler=training.scheduler)
    error_due = job.rank == error_rank
    for step in job.steps(steps, data=training.loader):
        with step:
            if error_due and step.index == error_step:
                error_due = False
                for parameter in training.model.parameters():
                    parameter.detach().fill_(torch.nan)
                raise ttp.StateLost("uncorrectable memory error")
            for (text,) in step.batches:
                training.step(step.index, text)
    training.tell_weights()


if __name__ == "__main__":
    if sys.argv[1] == "plain":
        import torch._dynamo  # once, and not in each process

        arguments = (int(sys.argv[2]), sys.argv[3])
        torch.multiprocessing.start_processes(train_plain, arguments, 4, start_method="fork")
    else:
        train_protected(*map(int, sys.argv[2:]))
