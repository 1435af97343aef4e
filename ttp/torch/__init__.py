"""ttp for stock PyTorch: `init`, then `Job.protect` and `Job.steps`."""

from ttp.torch.job import Job, init
from ttp.torch.step import Step

__all__ = ["Job", "Step", "init"]
