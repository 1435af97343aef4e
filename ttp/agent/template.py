"""The template process: does the program's imports once, then forks a worker for each request from the launcher.

It outlives a killed launcher just long enough to end everything that the workers started.
"""

import contextlib
import gc
import json
import os
import socket
import sys

from ttp.agent import linux, worker
from ttp.agent.preload import NotShareable, preload, read
from ttp.agent.sources import Sources
from ttp.agent.spec import Program


def serve(launcher: socket.socket) -> socket.socket | None:
    """Returns a worker's own socket in that worker, and None in the template when the launcher has gone."""
    workers: set[int] = set()
    while True:
        try:
            message, descriptors, _, _ = socket.recv_fds(launcher, 64, 3)
        except ConnectionError:
            message = b""
        if not message:
            for pid in workers:
                linux.signal_group(pid)
            return None
        if not descriptors:  # The launcher has buried this one, so its number may be reused.
            workers.discard(int(message))
            continue
        own, stdout, stderr = descriptors
        pid = fork_orphan()
        if pid == 0:
            launcher.close()
            for descriptor, standard in ((stdout, 1), (stderr, 2)):
                os.dup2(descriptor, standard)
                os.close(descriptor)
            return socket.socket(fileno=own)
        workers.add(pid)
        with socket.socket(fileno=own) as announcement, contextlib.suppress(ConnectionError):
            announcement.send(str(pid).encode(), socket.MSG_NOSIGNAL)
        os.close(stdout)
        os.close(stderr)


def fork_orphan() -> int:
    """Forks twice, so that the launcher adopts the worker and the template's death does not touch it."""
    reader, writer = os.pipe()
    if (middle := os.fork()) == 0:
        os.close(reader)
        if os.fork() != 0:
            os._exit(0)
        os.setsid()
        with contextlib.suppress(BrokenPipeError):  # The launcher is shutting down.
            os.write(writer, str(os.getpid()).encode())
        os.close(writer)
        return 0
    os.close(writer)
    os.waitpid(middle, 0)
    with os.fdopen(reader, "rb") as pipe:
        return int(pipe.read())


def main() -> None:
    descriptor, limit, description = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    program, launcher_pid = Program(**json.loads(description)), os.getppid()
    gc.disable()
    libraries, own_files = read(program)
    sources = Sources.read(own_files)
    try:
        preload(libraries, limit)
    except NotShareable as stop:
        os.execv(sys.executable, [*sys.orig_argv[:-2], str(stop.args[0]), description])
    gc.freeze()  # Collections in a worker would otherwise copy every page.
    gc.enable()
    own = serve(socket.socket(fileno=descriptor))
    if own is None:
        os._exit(0)
    worker.run(own, program, sources, launcher_pid)


if __name__ == "__main__":
    main()
