"""Classifies PyTorch's errors. Most are a plain `RuntimeError`, so only the text tells them apart."""

import torch

from ttp.errors import FaultKind

_SIGNS = {
    # CUDA's errors for these stick to the process.
    "uncorrectable ECC error": FaultKind.DEVICE_LOST,
    "uncorrectable NVLink error": FaultKind.DEVICE_LOST,
    "DefaultCPUAllocator: can't allocate memory": FaultKind.OUT_OF_MEMORY,
    "CUDA error: out of memory": FaultKind.OUT_OF_MEMORY,
    "gloo/transport/": FaultKind.COMMUNICATION,
    "communication was cut for a recovery": FaultKind.COMMUNICATION,  # after a trip through a future
}


def classify(error: BaseException) -> FaultKind | None:
    if isinstance(error, torch.OutOfMemoryError):
        return FaultKind.OUT_OF_MEMORY
    if isinstance(error, torch.distributed.DistNetworkError):
        return FaultKind.COMMUNICATION
    text = str(error) if isinstance(error, RuntimeError) else ""
    return next((kind for sign, kind in _SIGNS.items() if sign in text), None)
