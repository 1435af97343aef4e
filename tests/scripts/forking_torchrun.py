"""Stock torchrun, with the imports done before it forks so that reference runs are quick."""

import torch._dynamo  # noqa: F401
from torch.distributed.run import main

main()
