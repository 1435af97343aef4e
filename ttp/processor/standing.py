"""What a rank knows of its own state, and what the controller has told it to train by."""

from dataclasses import dataclass, field


@dataclass
class Standing:
    """What this rank's state is good for."""

    step: int
    intact: bool
    updating: bool = False
    corrupted: bool = False
    unproven: bool = False  # no step has been committed since the last recovery
    held: bool = False  # the training thread is carrying out orders
    leaving: str = ""
    replaceable: bool = False
    checksum_every: int | None = None
    checksum_until: int = 0
    check_gradients: bool = True
    skip_at: int | None = None  # the step whose update is to be left out if its gradients are non-finite
    carriers: dict[int, int] = field(default_factory=dict)  # by rank that the job goes without
