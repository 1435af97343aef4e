"""Data-parallel least squares in NumPy, protected through `ttp.Processor` alone.

ttp run --nproc-per-node 3 examples/numpy_training.py --kill 1:20 --lose-state 2:40
"""

import argparse
import contextlib
import hashlib
import os
import signal
import socket
import zlib

import numpy as np

import ttp

FEATURES = 64


class Mesh:
    """A TCP connection to every other rank. ttp leaves the data plane to its user."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self.peers: dict[int, socket.socket] = {}
        self.sockets: list[socket.socket] = []

    def connect(self, store: ttp.Store) -> None:
        listener = socket.create_server((store.host, 0))
        self.sockets.append(listener)
        store.set(f"address/{self.rank}", f"{store.host} {listener.getsockname()[1]}".encode())
        addresses = store.get([f"address/{rank}" for rank in range(self.world_size)])
        for peer, address in enumerate(addresses[: self.rank]):
            host, port = address.decode().split()
            self.peers[peer] = self._adopt(socket.create_connection((host, int(port))), store)
            self.peers[peer].sendall(self.rank.to_bytes(4))
        for _ in addresses[self.rank + 1 :]:
            connection = self._adopt(listener.accept()[0], store)
            self.peers[int.from_bytes(connection.recv(4, socket.MSG_WAITALL))] = connection

    def _adopt(self, connection: socket.socket, store: ttp.Store) -> socket.socket:
        self.sockets.append(connection)
        if store.closed:  # The cut came too early to reach this one.
            raise ttp.Interrupted("stopped while connecting")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def cut(self) -> None:
        for connection in self.sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        while self.sockets:
            self.sockets.pop().close()

    def receive(self, peer: int, like: np.ndarray) -> np.ndarray:
        data = self.peers[peer].recv(like.nbytes, socket.MSG_WAITALL)
        if len(data) < like.nbytes:
            raise ConnectionError(f"the connection to rank {peer} ended")
        return np.frombuffer(data, like.dtype).reshape(like.shape)

    def mean(self, values: np.ndarray) -> np.ndarray:
        for peer in self.peers.values():
            peer.sendall(values.tobytes())
        return np.mean([values if r == self.rank else self.receive(r, values) for r in range(self.world_size)], axis=0)


def gradient(weights: np.ndarray, step: int, rank: int) -> np.ndarray:
    inputs = np.random.default_rng([step, rank]).normal(size=(32, FEATURES))
    return inputs.T @ (inputs @ (weights - np.arange(FEATURES))) / len(inputs)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--kill", metavar="RANK:STEP")
    parser.add_argument("--lose-state", metavar="RANK:STEP")
    args = parser.parse_args()

    processor = ttp.Processor()
    rank = processor.rank
    mesh = Mesh(rank, processor.world_size)
    state = np.load(processor.checkpoint / "state.npy") if processor.checkpoint else np.zeros((2, FEATURES))
    weights, momentum = state

    def repair(context: ttp.RepairContext) -> None:
        for transfer in context.transfers:
            if transfer.source == rank:
                mesh.peers[transfer.destination].sendall(state.tobytes())
            else:
                state[:] = mesh.receive(transfer.source, state)

    processor.register(
        stop=lambda context: mesh.cut(),
        clean=lambda context: mesh.close(),
        rebuild=lambda context: mesh.connect(context.store),
        repair=repair,
        save=lambda context: np.save(context.directory / "state.npy", state),
        reload=lambda context: np.copyto(state, np.load(context.directory / "state.npy")),
        checksum=lambda context: [zlib.crc32(state)],
    )
    if not processor.replacement:  # A replacement connects in `rebuild`, along with everybody else.
        mesh.connect(processor.store)
    processor.start([ttp.ReplicaGroup(tuple(range(processor.world_size)), count=processor.world_size)])

    while True:
        try:
            if processor.step >= args.steps:
                if processor.complete():
                    break
                continue  # A recovery came first, and may have gone back.
            processor.between_steps()
            if args.kill == f"{rank}:{processor.step}" and not processor.replacement:
                os.kill(os.getpid(), signal.SIGKILL)
            if args.lose_state == f"{rank}:{processor.step}":
                args.lose_state, state[:] = None, np.nan
                raise ttp.StateLost("uncorrectable memory error")
            own = gradient(weights, processor.step, rank)
            with processor.waiting("the mean of the gradients"):
                update = mesh.mean(own)
            processor.begin_update()
            momentum[:] = 0.5 * momentum + update
            weights -= 0.1 * momentum
            processor.finish_update(processor.step + 1)
        except Exception as error:
            processor.report_fault(error)
            processor.wait_for_verdict()

    print(f"rank {rank}: weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
