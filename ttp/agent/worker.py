"""A forked worker: waits as a spare until it is given a rank, then runs the program as Python would."""

import contextlib
import json
import os
import runpy
import signal
import socket
import sys
import traceback
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from ttp.agent import linux, pages
from ttp.agent.preload import import_root, tell_rank
from ttp.agent.sources import Sources
from ttp.agent.spec import Instruction, Program
from ttp.errors import TtpError


def run(launcher: socket.socket, program: Program, sources: Sources, launcher_pid: int) -> None:
    _reseed()
    inherited: list[range] = []
    with launcher:
        while True:
            try:
                data = launcher.recv(1 << 18)
            except ConnectionError:
                data = b""
            if not data:
                os._exit(0)
            request = Instruction(**json.loads(data))
            if request.like:
                pages.copy_like(request.like, inherited)
                continue
            os.environ.update(request.environment)
            if request.start:
                break
            inherited = pages.writable()  # before it maps any of its own
            _warm_up()
    linux.die_with_parent()
    if os.getppid() != launcher_pid:
        os._exit(1)
    if program.kind == "executable":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited.
        os.execvp(program.target, [program.target, *program.arguments])
    if request.afresh:  # The libraries that are loaded have read the environment already.
        arguments = [str(sources.bequeath()), program.kind, program.target, *program.arguments]
        os.execv(sys.executable, [sys.executable, "-u", "-P", "-m", __name__, *arguments])
    tell_rank()
    _start(program, sources)


def _start(program: Program, sources: Sources) -> None:
    sys.argv = [program.target, *program.arguments]
    sys.path.insert(0, import_root(program))
    sys.excepthook = _record_error
    try:
        _execute(program, sources)
    except SystemExit as stop:
        if stop.code:
            sys.last_value = stop  # where code that runs at exit looks for a failure
        raise


def _execute(program: Program, sources: Sources) -> None:
    sources.install()
    if program.kind == "module":
        runpy.run_module(program.target, run_name="__main__", alter_sys=True)
    elif code := sources.code.get(str(Path(program.target).absolute())):
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = code.co_filename
        exec(code, vars(main))
    else:
        runpy.run_path(program.target, run_name="__main__")


def _reseed() -> None:
    """Separately started processes would each have seeds of their own."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _warm_up() -> None:
    """If the program uses ttp, an idle spare can get the TLS handshake out of the way."""
    if environment := sys.modules.get("ttp.processor.environment"):
        with contextlib.suppress(TtpError):  # A real problem will be met again.
            environment.warm_up()


def _record_error(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """Leaves the traceback for the launcher, which shows one and not one for each rank."""
    launching = {__file__, "<frozen runpy>", str(Path(__file__).with_name("template.py"))}
    while frames and frames.tb_frame.f_code.co_filename in launching:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(kind, error.with_traceback(frames), frames))
    Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text(json.dumps({"message": text, "pid": os.getpid()}))


def _start_afresh(descriptor: str, kind: Any, target: str, *arguments: str) -> None:
    _start(Program(kind, target, arguments), Sources.inherit(int(descriptor)))


if __name__ == "__main__":
    _start_afresh(*sys.argv[1:])
