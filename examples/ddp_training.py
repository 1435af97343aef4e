"""A DDP script with ttp's lines in it.

ttp run --nproc-per-node 4 examples/ddp_training.py

Each rank prints its process id. Kill one, and the final digest stays the same.
"""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ttp.torch

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 3000

job = ttp.torch.init()
print(f"rank {job.rank} is process {os.getpid()}")

torch.manual_seed(0)
points = torch.randn(4096, 8)
dataset = TensorDataset(points, (points.norm(dim=1) > 2.7).long())
loader = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset))
model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2)))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
best = {"accuracy": 0.0}


@torch.no_grad()
def evaluate() -> None:
    model.eval()
    inputs, labels = dataset[job.rank :: job.world_size]
    correct = (model(inputs).argmax(1) == labels).sum()
    dist.all_reduce(correct)
    best["accuracy"] = max(best["accuracy"], correct.item() / len(dataset))
    if job.rank == 0:
        print(f"step {job.step}: best accuracy {best['accuracy']:.3f}")
    model.train()


job.protect(model=model, optimizer=optimizer, scheduler=scheduler, best=best)
job.every(250, evaluate)

for step in job.steps(STEPS, data=loader):
    with step:
        for x, y in step.batches:
            nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

if job.rank == 0:
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    print("digest of the weights:", hashlib.sha256(weights).hexdigest()[:16])
