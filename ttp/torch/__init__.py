"""ttp for stock PyTorch: `init`, then `Job.protect` and `Job.steps`."""

from ttp.torch.job import Job, init
from ttp.torch.step import Step
from ttp.torch.warm_up import warm_up as _warm_up  # noqa: F401  (the launcher calls it in a spare)

__all__ = ["Job", "Step", "init"]
