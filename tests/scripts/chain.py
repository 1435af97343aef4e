"""A job whose state is a chain of hashes over every rank's part of every step. Tests steer it with files.

`block-PLACE` holds the ranks at that place, `fail-RANK` raises an error once, and `finish` ends training.
"""

import hashlib
import os
import socket
import sys
import threading
import time
import zlib
from pathlib import Path

import numpy as np
from numpy_training import Mesh

import ttp

processor = ttp.Processor()
rank, size = processor.rank, processor.world_size
state = bytearray((processor.checkpoint / "state").read_bytes() if processor.checkpoint else 32)
live, mesh = list(range(size)), Mesh(rank, size)
Path(f"pid-{rank}").write_text(str(os.getpid()))


def reach(place):
    while Path(f"block-{place}").exists():
        Path(f"at-{place}").touch()
        time.sleep(0.005)


def at(place, function=lambda context: None):
    def handle(context):
        reach(place)
        function(context)

    return handle


def rebuild(context):
    live[:] = [each for each in range(size) if each not in context.carriers]
    mesh.rank, mesh.world_size, mesh.peers = live.index(rank), len(live), {}
    mesh.connect(context.store)


def repair(context):
    for move in context.transfers:
        if move.source == rank:
            mesh.peers[live.index(move.destination)].sendall(state)
        else:
            state[:] = mesh.receive(live.index(move.source), np.zeros(32, np.uint8)).tobytes()


def train():
    parts = np.zeros(size + 1, np.int64)
    for each in (rank, *processor.carried):
        parts[each] = (processor.step + 1) * (each + 1)
    parts[size] = Path("finish").exists()
    with processor.waiting("the exchange"):
        for peer in mesh.peers.values():
            peer.sendall(parts.tobytes())
        parts = parts + sum(mesh.receive(peer, parts) for peer in mesh.peers)
    processor.begin_update()
    state[:] = hashlib.sha256(state + parts[:size].tobytes()).digest()
    processor.finish_update(processor.step + 1)
    with open("commits", "a") as log:
        print(processor.step, processor.store.generation, rank, socket.gethostname(), state.hex(), file=log)
    time.sleep(0.02)  # the step's work
    return parts[size] > 0


processor.register(
    stop=lambda context: mesh.cut(),
    clean=at("stop", lambda context: mesh.close()),
    rebuild=at("rebuild", rebuild),
    repair=at("repair", repair),
    rollback=at("rollback"),
    resume=at("resume"),
    save=at("save", lambda context: (context.directory / "state").write_bytes(state)),
    rename=at(
        "rename",
        lambda context: context.source.rename(context.destination) if not context.destination.exists() else None,
    ),
    reload=at("reload", lambda context: state.__setitem__(slice(None), (context.directory / "state").read_bytes())),
    checksum=lambda context: [zlib.crc32(state)],
    rejoin=lambda context: (mesh.close(), rebuild(context)),
    **({} if "rigid" in sys.argv else {"downgrade_rebuild": at("rebuild", rebuild)}),
)
reach("set-up")
if not processor.replacement:
    mesh.connect(processor.store)
processor.start([ttp.ReplicaGroup(range(size), size)])
finishing = False
while True:
    try:
        if finishing and processor.complete():
            break
        processor.between_steps()
        if (fault := Path(f"fail-{rank}")).exists():
            how = fault.read_text()
            fault.unlink()
            if how == "hang":
                threading.Event().wait()
            state[:] = bytes(32)
            raise (ttp.StateCorrupted if how == "corrupt" else ttp.StateLost)(how or "injected")
        finishing = train()
    except ttp.ControllerLost:
        raise
    except Exception as error:
        finishing = False
        processor.report_fault(error)
        processor.wait_for_verdict()
print(f"rank {rank} finished at step {processor.step}")
