import workload
from torch.nn.parallel import DistributedDataParallel

import ttp.torch

job = ttp.torch.init()
net, optimizer = workload.build()
model = DistributedDataParallel(net)
job.protect(model=model, optimizer=optimizer)
for step in job.steps(workload.STEPS):
    with step:
        workload.forward_and_backward(model, step.index, job.rank)
        optimizer.step()
        optimizer.zero_grad()
    if step.committed:
        workload.note("commit", job.rank, step.index)
workload.note_result(net, job.rank)
