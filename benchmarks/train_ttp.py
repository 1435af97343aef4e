import workload
from torch.nn.parallel import DistributedDataParallel

import ttp.torch

job = ttp.torch.init(workload.BACKEND)
net, optimizer = workload.build()
model = DistributedDataParallel(net)
job.protect(model=model, optimizer=optimizer)
data = workload.loader() if workload.MODEL.samples else lambda number, rank: None
for step in job.steps(workload.STEPS, data=data):
    ranks = []
    with step:
        for samples in step.batches:
            workload.forward_and_backward(model, step.index, job.rank, samples)
            ranks.append(job.rank)
        optimizer.step()
        optimizer.zero_grad()
    if step.committed:
        workload.note("commit", job.rank, step.index)
        for rank in ranks[1:]:
            workload.note("carried", rank, step.index)
workload.note_result(net, job.rank)
