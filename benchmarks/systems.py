"""The command that starts each system. `{ranks}` is filled in."""

from trials import BATCH, LAST_SAVE, NO_SPARE

_TORCHRUN = "--nproc-per-node={ranks} --standalone --local-addr=127.0.0.1 --monitor-interval=0.01"
_RESTARTING = f"{_TORCHRUN} --max-restarts=30"
_FORKING = f"forking_torchrun.py {_RESTARTING} --start-method=fork --run-path train_torchrun.py"
_TTP = "-m ttp run --nproc-per-node={ranks}"

PEERS = {
    "torchft": "supervise_torchft.py",
    "nvrx": "supervise_nvrx.py",
    "torchrun-fork": f"{_FORKING} --checkpoint",
    "torchrun": f"-m torch.distributed.run {_RESTARTING} train_torchrun.py --checkpoint",
}
SYSTEMS = {
    "ttp": f"{_TTP} train_ttp.py",
    "ttp-standby": f"{_TTP} --standby train_ttp.py",
    "ttp-reload": f"{_TTP} --strategies=reload --checkpoint-every=1 train_ttp.py",
    **PEERS,
    "plain": _FORKING,
    "plain-batch": f"{BATCH} {_FORKING}",
    "plain-batch-barrier": f"{BATCH} {_FORKING} --barrier",
    "torchft-batch": f"{BATCH} {PEERS['torchft']}",
}
FRAMEWORKS = {"lightning": "train_lightning.py", "trainer": "train_trainer.py"}
_TTP_FLAGS = {NO_SPARE: "--spares=0 --strategies=shrink", LAST_SAVE: "--strategies=save"}


def command(system: str, fault: str, framework: str | None) -> str:
    words = SYSTEMS[system]
    if framework:
        words = words.replace("train_ttp.py", "train_torchrun.py --ttp")
        words = words.replace("train_torchrun.py", FRAMEWORKS[framework])
    return words.replace(_TTP, f"{_TTP} {_TTP_FLAGS.get(fault, '')}")
