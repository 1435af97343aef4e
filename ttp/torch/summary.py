"""The line that tells the user, at the start, how well the job is protected."""

from ttp.core.words import name_size
from ttp.torch.division import Division
from ttp.torch.protected import Protected
from ttp.torch.snapshots import Snapshots, shortage


def summarize(protected: Protected, division: Division, snapshots: Snapshots) -> str:
    return f"protecting {', '.join(protected.named)}: {_losses(division)}; {_memory(division, snapshots)}"


def _losses(division: Division) -> str:
    holders = division.findings.fewest_holders
    if holders == 1:
        return "some state has no replica" if division.is_sharded else "there is no replica"
    subject = "each shard is on at least" if division.is_sharded else "the state is on"
    doubt = ", if their gradients prove equal" * bool(division.findings.assumed)
    return f"{subject} {holders} ranks{doubt}, so any {holders - 1} can be lost at once"


def _memory(division: Division, snapshots: Snapshots) -> str:
    if snapshots.short_of_memory:
        return shortage(snapshots.needed)
    if not snapshots.wanted:
        loss = "any loss" if division.findings.fewest_holders == 1 else "a greater loss"
        return f"{loss} goes back to a checkpoint, and no memory is spent on snapshots"
    ranks = "any ranks" if snapshots.shelf.lasting else "any one rank"
    node = " or of one node" * snapshots.off_node
    return f"snapshots cover the loss of {ranks}{node}, in {name_size(snapshots.needed)} of host memory for each rank"
