"""Keeps non-finite gradients from the weights."""

import math
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from ttp.torch.protected import Protected


def first_non_finite(optimizers: Sequence[Optimizer], protected: Protected) -> str | None:
    """The name of the first parameter that has one."""
    pairs = [
        (p, g)
        for each in optimizers
        for group in each.param_groups
        for p in group["params"]
        if (g := p.grad) is not None
    ]
    gradients = [gradient._values() if gradient.is_sparse else gradient for _, gradient in pairs]
    if not gradients:
        return None
    with torch.no_grad():
        norms = torch._foreach_norm(gradients)
        if len({norm.device for norm in norms}) == 1 and math.isfinite(torch.stack(norms).sum()):
            return None
        # A norm can overflow though every value is finite.
        spoilt = next((p for (p, _), each in zip(pairs, gradients, strict=True) if not each.isfinite().all()), None)
    return None if spoilt is None else protected.parameter_names.get(id(spoilt), "a parameter")


def drop_gradients(optimizer: Optimizer) -> None:
    """Optimizers leave alone a parameter that has none."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
