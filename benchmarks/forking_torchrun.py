"""torchrun with the imports done before it forks its workers."""

import torch._dynamo  # noqa: F401
from torch.distributed.run import main

main()
