"""Starts `ttp run` with a template that has imported torch already, which is most of a small job's time.

A server does the imports once. For each job it forks a process that leaves a dormant child behind and becomes the real
launcher. That launcher's PYTHON_EXEC is `scripts/wake.py`, which hands its arguments to the child.
"""

import atexit
import ctypes
import faulthandler
import fcntl
import functools
import gc
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from ttp.agent import linux, template

_MAX_BYTES = 1 << 18
_libc = ctypes.CDLL(None)


class Launcher(subprocess.Popen):
    """A child of this process, like any other."""

    def __init__(self, arguments, *, cwd, env, stdout, stderr):
        self._request = json.dumps([arguments, str(cwd), env]).encode(), stdout.fileno()
        super().__init__(arguments)

    def _execute_child(self, *_):
        request, log = self._request
        linux.adopt_orphans()
        try:
            socket.send_fds(_server(), [request], [log])
            self.pid, self._child_created = int(_server().recv(64)), True
        finally:
            linux._prctl(linux._PR_SET_CHILD_SUBREAPER, 0)


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    home = tempfile.TemporaryDirectory()
    python, wake = Path(home.name, "python"), Path(__file__).with_name("scripts") / "wake.py"
    python.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", str(wake)])} "$@"\n')
    python.chmod(0o700)
    environment = os.environ | {"TEST_MARK": "-" * 32, "OMP_NUM_THREADS": "1"}
    with theirs:
        command = [sys.executable, "-u", "-P", __file__, str(theirs.fileno()), python]
        server = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
    atexit.register(lambda: (ours.close(), server.wait(), home.cleanup()))
    return ours


def _serve(tests, python):
    """Returns only in a dormant child, with the socket that wakes it."""
    while True:
        request, logs, *_ = socket.recv_fds(tests, _MAX_BYTES, 1)
        if not request:
            os._exit(0)
        if pid := template.fork_orphan():
            os.close(*logs)
            tests.send(str(pid).encode())
            continue
        tests.close()
        arguments, directory, environment = json.loads(request)
        os.chdir(directory)
        for stream in (1, 2):
            os.dup2(*logs, stream)
        os.close(*logs)
        _libc.getenv.restype = ctypes.c_void_p
        ctypes.memmove(_libc.getenv(b"TEST_MARK"), environment["TEST_MARK"].encode(), 32)  # where /proc reads it
        bell = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        bell.bind(f"\0{environment['TEST_MARK']}")
        bell.listen()
        if os.fork():
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.execve(arguments[0], arguments, environment | {"PYTHON_EXEC": python})
        return bell


def _become_template(bell):
    linux.die_with_parent()
    os.setsid()
    with bell:
        waker = bell.accept()[0]
    linux._prctl(linux._PR_SET_PDEATHSIG, 0)
    request, received, *_ = socket.recv_fds(waker, _MAX_BYTES, 250)
    arguments, environment, numbers = json.loads(request)
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, 512) for each in received]
    waker.close()
    for each in received:
        os.close(each)
    for each, number in zip(moved, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.orig_argv, sys.argv = [sys.executable, *arguments], arguments[-4:]
    faulthandler.enable()


if __name__ == "__main__":
    gc.disable()
    template.preload(["torch", "ttp.torch", "torch.distributed.optim", "torch.distributed.pipelining"], -1)
    _become_template(_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]))
    template.main()
