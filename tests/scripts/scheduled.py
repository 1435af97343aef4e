"""DDP for the tests on real schedulers. Its steps are slow until `hurry` exists in the directory of TEST_SIGNALS."""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import shipped_model  # only in a zip
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ttp.torch

STEPS = 500
signals = Path(os.environ["TEST_SIGNALS"])


def train(index):
    torch.manual_seed(index * 10 + dist.get_rank())
    model(torch.randn(16, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


job = None if "--plain" in sys.argv else ttp.torch.init()
if job is None:
    dist.init_process_group("gloo", f"file://{signals}/store", world_size=2, rank=int(os.environ["RANK"]))
facts = {
    name: value for name, value in os.environ.items() if name.startswith(("TTP_", "TEST_")) and "SECRET" not in name
}
print("started", json.dumps(facts | {"pid": os.getpid(), "arguments": sys.argv[1:]}))
torch.manual_seed(0)
model = DistributedDataParallel(shipped_model.build())
optimizer = torch.optim.AdamW(model.parameters())
if job:
    job.protect(model=model, optimizer=optimizer)
    for step in job.steps(STEPS):
        with step:
            time.sleep(0 if (signals / "hurry").exists() else 0.3)  # the step's work
            train(step.index)
else:
    for index in range(STEPS):
        train(index)
state = [*model.parameters(), *(value for each in optimizer.state.values() for value in each.values())]
print("digest", hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in state)).hexdigest())
